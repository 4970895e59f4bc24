"""Numbers as people write them: decimal commas, thousands marks, currency signs, percentages."""

import re
import unicodedata
from collections.abc import Iterable
from math import nan

NO_LABEL = frozenset(["", "na", "n/a", "n.a.", "nan", "null", "<na>", "#n/a", "\\n", "?"])
NO_NUMBER = NO_LABEL | {"none", "nil", "missing", "nat", "-", "--", "–", "—", ".", ".."}

_GROUPED = {  # by decimal mark; Indian groups have two digits
    mark: re.compile(
        rf"[+-]?(([1-9]\d{{0,2}}([{group} ']\d\d\d?)*[{group} ']\d\d\d|\d+)({point}\d*)?"
        rf"|{point}\d+)([eE][+-]?\d+)?"
    )
    for mark, point, group in (("point", r"\.", ","), ("comma", ",", "."))
}
_SIGNS = re.compile(r" ?[$€£¥₹₩₽%] ?")
_WITH_UNIT = re.compile(r"[<>~≈≤≥(]? ?[+-]?[.,]?\d[\d.,' ]*([eE][+-]?\d+)? ?[^\d\s]{0,8}")


def _plain(cell: str) -> str:
    return _SIGNS.sub("", unicodedata.normalize("NFKC", cell).replace("−", "-").replace("’", "'"))


def parse_number(cell: str, mark: str) -> float | None:
    """NaN for a missing value, and None for anything that is no number under this decimal mark."""
    if cell.lower() in NO_NUMBER:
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
    return "point" if lead > 0 else "comma" if lead < 0 else None
