"""From a model's settings and the data's form to the model: one of handgrad's, or the user's."""

import inspect
import pkgutil
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from handgrad.errors import UserError
from handgrad.models.form import Form
from handgrad.models.registry import MODELS, call

MOST_PARAMETERS, MOST_LAYERS = 10**9, 1000


class _Unfilled(TorchFunctionMode):
    """Skips drawing weights on the "meta" device, for which torch would import its compiler."""

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if getattr(function, "__name__", "") in ("normal_", "uniform_", "log_"):
            return args[0] if args else kwargs["tensor"]
        return function(*args, **kwargs or {})


def import_class(name: str, folders: Sequence[Path] = ()) -> type[nn.Module]:
    """`name` is MODULE:CLASS or FILE.py:CLASS. Importing it runs the user's code."""
    path, places = name, [*folders, Path.cwd()]
    if ".py:" in name:
        file, _, attribute = name.rpartition(":")
        path, places = f"{Path(file).stem}:{attribute}", [Path(file).resolve().parent]
    before = sys.path[:]
    sys.path[:0] = map(str, places)
    try:
        kind = pkgutil.resolve_name(path)
    except Exception as error:
        raise UserError(f"cannot load {name}, given as MODULE:CLASS: {error}") from error
    finally:
        sys.path[:] = before
    if not (isinstance(kind, type) and issubclass(kind, nn.Module)):
        raise UserError(f"{name} is not a subclass of torch.nn.Module")
    return kind


def trusted_folders(name: str, trust: Sequence[str]) -> list[Path]:
    """Where to look for a stored run's model, if the user trusts its module or its file."""
    module = name.rpartition(":")[0].removesuffix(".py").rpartition("/")[2]
    files = [Path(t).expanduser() for t in trust if t.endswith(".py") and Path(t).stem == module]
    if ":" in name and (name.count(":") > 1 or "/" in name or ".py:" in name):
        raise UserError(f"the run's model {name!r} is not named as MODULE:CLASS")
    if ":" in name and module not in trust and not files:
        raise UserError(
            f"the run's model {name!r} is not handgrad's, and loading it runs its code: "
            f"if you trust that, add --trust {module} or --trust FOLDER/{module}.py"
        )
    return [file.parent for file in files]


def build_model(
    settings: Mapping[str, Any],
    form: Form,
    seed: int | None,
    folders: Sequence[Path] = (),
    check: Callable[[nn.Module], None] = lambda sketch: None,
) -> nn.Module:
    """The builder gets the settings, and whichever of `form` and its fields it names.

    `check` sees the model first on the "meta" device, and may refuse it.
    """
    options = dict(settings)
    name = options.pop("name")
    own = ":" in name
    builder: Callable[..., nn.Module] = import_class(name, folders) if own else MODELS.find(name)
    offered = asdict(form) | {"form": form, "input_size": form.input_size}
    options |= {
        key: offered[key] for key in inspect.signature(builder).parameters if key in offered
    }
    if options.get("num_layers", 1) > MOST_LAYERS or options.get("stack", 1) > MOST_LAYERS:
        raise UserError(f"a model can have {MOST_LAYERS:,} layers at most")
    with torch.device("meta"), _Unfilled():  # sizes without memory
        try:
            sketch = call(f"model {name!r}", builder, options)
        except (NotImplementedError, RuntimeError, TypeError) as error:
            if not own:
                raise UserError("the model is too large to make: shrink it") from error
            sketch = nn.Module()  # its own code needs real numbers to start
    if (count := sum(parameter.numel() for parameter in sketch.parameters())) > MOST_PARAMETERS:
        raise UserError(f"the model has {count:,} parameters, over {MOST_PARAMETERS:,}: shrink it")
    check(sketch)
    if seed is not None:
        torch.manual_seed(seed)
    model = builder(**options)
    if "form" not in options:
        _try_out(model, form, name)
    elif options.get("engine") == "auto":  # torch's convolution and pooling are faster so
        model.to(memory_format=torch.channels_last)
    return model


@torch.no_grad()
def _try_out(model: nn.Module, form: Form, name: str) -> None:
    """A model that does not take the whole form may not fit it."""
    inputs = form.example(2)
    given = ", ".join(f"{x.dtype} {tuple(x.shape)}".removeprefix("torch.") for x in inputs)
    wanted = (2, *form.input_shape[: form.every_step], form.output_size)
    try:
        output = model.eval()(*inputs)
    except Exception as error:
        cause = f"{type(error).__name__}: {error}".splitlines()[0]
        raise UserError(
            f"the model {name} fails on this data's inputs, {given}: {cause}"
        ) from error
    model.train()
    if (shape := getattr(output, "shape", type(output).__name__)) != wanted:
        found = shape if isinstance(shape, str) else tuple(shape)
        raise UserError(f"the model {name} gives {found} for {given}, and this data needs {wanted}")
