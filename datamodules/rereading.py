"""A stored run's own data once more, read as the run decided, for `evaluate` and `resume`."""

from dataclasses import dataclass
from typing import Any

from handgrad.datamodules.base import DATA, Data
from handgrad.errors import UserError
from handgrad.inputs.preparation import Preparation


@dataclass
class Original:
    """What a checkpoint knows of the data that it was trained on."""

    preparation: Preparation
    fingerprint: str
    is_format_1: bool


def reread(settings: dict[str, Any], original: Original, order_matters: bool) -> Data:
    """`order_matters` if the model reads a row's columns as time steps."""
    then = original.preparation
    settings = settings | then.decisions()
    data = DATA.build(**settings)
    inputs = [getattr(preparation, "inputs", []) for preparation in (then, data.preparation)]
    if inputs[0] != inputs[1] and sorted(inputs[0]) == sorted(inputs[1]) and not order_matters:
        settings["columns"] = inputs[0]  # format 1 put x10 before x2
        data = DATA.build(**settings)
    if data.fingerprint == original.fingerprint:
        return data
    change = _change(then, data.preparation)
    if original.is_format_1 and "path" in settings:
        raise UserError(
            f"the data has changed since training, or handgrad 0.1.0 misread it: {change}. "
            "The run still predicts; for scores that can be trusted, train again"
        )
    raise UserError(f"the data has changed since training: {change}. Restore it, or train again")


def _change(then: Preparation, now: Preparation) -> str:
    for (what, before), after in zip(_facts(then).items(), _facts(now).values(), strict=True):
        if before != after:
            lost, gained = (sorted(names)[:5] for names in (before - after, after - before))
            changes = [f"no longer include {', '.join(map(repr, lost))}"] if lost else []
            changes += [f"now include {', '.join(map(repr, gained))}"] if gained else []
            return f"its {what} {' and '.join(changes)}"
    return "its rows, their values, their order or their split differ"


def _facts(preparation: Preparation) -> dict[str, set[str]]:
    plain = preparation.for_export()
    return {
        "input columns": set(getattr(preparation, "inputs", [])),
        "time columns": set(filter(None, [plain.get("time")])),
        "classes": set(plain.get("targets", {}).get("names", [])),
        "categories": {level for levels in plain.get("levels", []) for level in levels},
    }
