"""What the user can say about how a file is written."""

from dataclasses import dataclass, fields
from typing import Any, Self

from handgrad.errors import UserError, unknown

SEPARATORS = {"tab": "\t", "semicolon": ";", "bar": "|", "comma": ",", "spaces": " "}
CHOICES = {
    "separator": tuple(SEPARATORS),
    "header": ("true", "false"),
    "decimal": ("point", "comma"),
    "date_order": ("dmy", "mdy", "ymd"),
}


class Keys:
    """A dataclass whose fields are `data.` keys."""

    @classmethod
    def taken_from(cls, options: dict[str, Any]) -> Self:
        """Removes its own keys from a data set's `options`."""
        names = [field.name for field in fields(cls)]  # type: ignore[arg-type]
        return cls(**{name: options.pop(name) for name in names if name in options})


@dataclass
class FileFormat(Keys):
    """A field that is None is left for the file to show."""

    encoding: str = "utf-8"
    separator: str | None = None
    header: str | None = None
    decimal: str | None = None
    date_order: str | None = None
    first_year: int | None = None  # the earliest that a two-digit year can mean

    def __post_init__(self) -> None:
        for key, known in CHOICES.items():
            value = str(getattr(self, key)).lower()
            if value not in (*known, "auto", "none"):
                raise unknown(f"data.{key}", getattr(self, key), known)
            setattr(self, key, value if value in known else None)
        if self.first_year is not None:
            if not (str(self.first_year).isdecimal() and 1000 <= int(self.first_year) <= 9000):
                raise UserError(f"data.first_year must be a year, got {self.first_year}")
            self.first_year = int(self.first_year)


KEYS = tuple(field.name for field in fields(FileFormat))
