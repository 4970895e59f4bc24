"""Fitted objects as plain data and back, by stable names."""

from dataclasses import fields
from typing import Any, ClassVar

_KINDS: dict[str, Any] = {}


class Stored:
    """A dataclass whose fields are numbers, strings, further `Stored` objects, or lists of them.

    Its `kind` and its field names are part of the checkpoint format.
    """

    kind: ClassVar[str]

    def __init_subclass__(cls, kind: str | None = None) -> None:
        if kind:
            cls.kind, _KINDS[kind] = kind, cls

    def plain(self) -> dict[str, Any]:
        names = [field.name for field in fields(self)]  # type: ignore[arg-type]
        return {"kind": self.kind} | {name: _plain(getattr(self, name)) for name in names}


def _plain(value: Any) -> Any:
    if isinstance(value, list) and value and isinstance(value[0], Stored):
        return [item.plain() for item in value]
    return value.plain() if isinstance(value, Stored) else value


def restore(plain: Any) -> Any:
    if isinstance(plain, list) and plain and isinstance(plain[0], dict):
        return [restore(item) for item in plain]
    if not isinstance(plain, dict):
        return plain
    values = {name: restore(value) for name, value in plain.items()}
    return _KINDS[values.pop("kind")](**values)
