"""Numbers as people write them: decimal commas, thousands marks, currency signs, percentages."""

import re
import unicodedata
from collections.abc import Iterable, Sequence
from math import nan

import numpy as np

from handgrad.inputs.labels import GAPS

_GAPS = {gap.lower() for gap in GAPS} | {
    "none",
    "nil",
    "missing",
    "nat",
    "-",
    "--",
    "–",
    "—",
    ".",
    "..",
}
GAP_SPELLINGS = sorted(GAPS | _GAPS | {gap.upper() for gap in _GAPS} | {"None", "NaT"})

_PLAIN = {  # what the parser reads by itself
    mark: re.compile(rf" *[+-]?(\d+{point}\d*|{point}\d+|0|[1-9]\d*)([eE][+-]?\d+)? *")
    for mark, point in (("point", r"\."), ("comma", ","), (None, "(?!)"))
}
_GROUPED = {  # by decimal mark; Indian groups have two digits
    mark: re.compile(
        rf"[+-]?(([1-9]\d{{0,2}}([{group} ']\d\d\d?)*[{group} ']\d\d\d|\d+)({point}\d*)?"
        rf"|{point}\d+)([eE][+-]?\d+)?"
    )
    for mark, point, group in (("point", r"\.", ","), ("comma", ",", "."))
}
_SIGNS = re.compile(r" ?[$€£¥₹₩₽%] ?")
_WITH_UNIT = re.compile(r"[<>~≈≤≥(]? ?[+-]?[.,]?\d[\d.,' ]*([eE][+-]?\d+)? ?[^\d\s]{0,8}")


def is_gap(cell: str) -> bool:
    """Whether it stands for a missing number."""
    return cell.lower() in _GAPS


def are_plain_numbers(cells: Iterable[str], mark: str | None) -> bool:
    filled = set(cells).difference(GAP_SPELLINGS)
    return bool(filled) and all(map(_PLAIN[mark].fullmatch, filled))


def parse_plain_numbers(cells: Sequence[str], mark: str) -> np.ndarray | None:
    """Quickly, or None if some cell needs `parse_number`."""
    joined = "\0".join(cells)
    if "_" in joined or (mark == "comma" and "." in joined):
        return None  # float() would take 1_0 for ten, and 1.000 for one
    cells = joined.replace(",", ".").split("\0") if mark == "comma" else cells
    try:
        return np.array([nan if is_gap(cell) else float(cell) for cell in cells])
    except ValueError:
        return None


def _plain(cell: str) -> str:
    return _SIGNS.sub("", unicodedata.normalize("NFKC", cell).replace("−", "-").replace("’", "'"))


def parse_number(cell: str, mark: str) -> float | None:
    """NaN for a missing value, and None for anything that is no number under this decimal mark."""
    if is_gap(cell):
        return nan
    plain = _plain(cell)
    if not _GROUPED[mark].fullmatch(plain):
        return None
    digits = re.sub("[, ']" if mark == "point" else "[. ']", "", plain).replace(",", ".")
    return float(digits) / (100 if "%" in cell else 1)


def looks_like_number(cell: str) -> bool:
    """Also `12 kg` and `<5`, which are not categories either."""
    return len(cell) < 40 and bool(_WITH_UNIT.fullmatch(_plain(cell)))


def decimal_mark(cells: Iterable[str]) -> str | None:
    """The mark that most cells need. 1,234 and 1.234 fit both, so they count for neither."""
    lead = 0
    for cell in cells:
        if ("." in cell or "," in cell) and len(cell) < 40:
            point, comma = (bool(pattern.fullmatch(_plain(cell))) for pattern in _GROUPED.values())
            lead += point - comma
            if abs(lead) > 100:
                break
    if lead == 0:
        return None
    return "point" if lead > 0 else "comma"
