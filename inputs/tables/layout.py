"""How a table's file turned out to be written. A run stores this, and reads new files by it."""

from dataclasses import dataclass, field

from handgrad.inputs.stored import Stored


@dataclass(frozen=True)
class Notation(Stored, kind="notation"):
    """How one column writes its numbers or dates."""

    column: str = ""
    decimal: str | None = None
    date_order: str | None = None
    first_year: int | None = None


@dataclass
class Layout(Stored, kind="layout"):
    separator: str | None = None
    header: bool = True
    decimal: str | None = None
    names: list[str] = field(default_factory=list)  # of all the file's columns, in its order
    notations: list[Notation] = field(default_factory=list)  # where `decimal` does not say it all

    def summary(self) -> str:
        facts = [f"separator={self.separator}", f"header={str(self.header).lower()}"]
        if self.decimal:
            facts.append(f"decimal={self.decimal}")
        for notation in self.notations[:5]:
            own = {"date_order": notation.date_order, "first_year": notation.first_year}
            if notation.decimal != self.decimal:
                own["decimal"] = notation.decimal
            facts += [
                f"{key}={value} in {notation.column!r}" for key, value in own.items() if value
            ]
        return "format: " + ", ".join(f"data.{fact}" for fact in facts)
