"""Labels are the user's. Only stray spellings of one label are merged."""

import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np

GAPS = frozenset(
    [
        "",
        "NA",
        "na",
        "N/A",
        "n/a",
        "N.A.",
        "n.a.",
        "NaN",
        "NAN",
        "nan",
        "NULL",
        "Null",
        "null",
        "<NA>",
        "#N/A",
        "\\N",
        "?",
    ]
)
CASES = ("auto", "merge", "keep")
STRAY = 0.05  # the share of a code's rows that may be in another case by mistake


class Labels(NamedTuple):
    names: list[str]  # each label's most usual spelling
    codes: np.ndarray  # each row's place among them, or −1 if it is missing


def tidy(label: str) -> str:
    """Without what never changes a meaning: extra spaces, a full stop, the `.0` of `1.0`."""
    label = " ".join(unicodedata.normalize("NFKC", label).split())
    return re.sub(r"(?<=\d)[.,]0$|(?<=\w)\.$", "", label)


def any_case(label: str) -> str:
    """A single letter keeps its case, since `a` may not be `A`."""
    label = tidy(label)
    return label.casefold() if len(label) > 1 else label


def merged(
    spellings: Sequence[str], codes: np.ndarray, gaps: Collection[str], case: str = "auto"
) -> Labels:
    """`codes` gives each row's spelling. `case` is auto, merge or keep."""
    counts = np.bincount(codes, minlength=len(spellings))
    usual_first = [code for code in np.argsort(-counts, kind="stable").tolist() if counts[code]]
    alike: dict[str, list[int]] = {}
    for code in usual_first:
        if spellings[code] not in gaps:
            alike.setdefault(any_case(spellings[code]), []).append(code)
    names: list[str] = []
    places = np.full(len(spellings), -1)
    for members in alike.values():
        for label in _labels_among(members, spellings, counts, case):
            places[label] = len(names)
            names.append(unicodedata.normalize("NFC", spellings[label[0]]))
    return Labels(names, places[codes])


def _labels_among(
    members: list[int], spellings: Sequence[str], counts: np.ndarray, case: str
) -> list[list[int]]:
    """`Male` and `male` are one label, but `AA`, `Aa` and `aa` are three unless two are rare."""
    if len(members) == 1 or case == "merge":
        return [members]
    by_case: dict[str, list[int]] = {}
    for code in members:
        by_case.setdefault(tidy(spellings[code]), []).append(code)
    rows = counts[members].sum()
    strays = rows - max(counts[label].sum() for label in by_case.values())
    one_label = all(map(_is_a_word, by_case)) or strays <= max(1, STRAY * rows)
    return [members] if one_label and case == "auto" else list(by_case.values())


def _is_a_word(label: str) -> bool:
    usual_case = label in (label.lower(), label.upper(), label.title(), label.capitalize())
    letters = set(filter(str.isalpha, label.casefold()))
    if not usual_case:
        return len(letters) >= 5  # iPhone, but not AaBb
    return len(letters) >= 3 or label.casefold() in ("no", "ok")


def levels_of(names: Sequence[str]) -> list[str]:
    """How each label is stored: in lower case, unless only its case sets it apart."""
    shared = Counter(map(any_case, names))
    return [tidy(name) if shared[any_case(name)] > 1 else any_case(name) for name in names]


def places_among(known: Sequence[str], spellings: Sequence[str]) -> list[int | None]:
    """Which of the `known` labels each spelling stands for, if any."""
    shared = Counter(map(any_case, known))
    exact = {tidy(label): place for place, label in enumerate(known)}
    exact |= {label: place for place, label in enumerate(known)}
    loose = {any_case(label): place for place, label in enumerate(known)}
    places = []
    for spelling in spellings:
        place = exact.get(spelling, exact.get(tidy(spelling)))
        if place is None and shared[any_case(spelling)] == 1 and spelling not in GAPS:
            place = loose[any_case(spelling)]
        places.append(place)
    return places
