"""Text as tokens, characters or words, in any script; and tokens as numbers."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import count, groupby
from typing import NamedTuple

import numpy as np

from handgrad.errors import UserError, unknown
from handgrad.inputs.files import pieces
from handgrad.inputs.stored import Stored

LEVELS = ("characters", "words")
MOST_TOKENS = 100_000
UNKNOWN = 0  # every token outside the vocabulary
# Thai, Lao, Tibetan, Myanmar, Khmer, kana and Chinese have no spaces: each character is a word.
UNSPACED = (
    "\u0e00-\u109f\u1780-\u17ff\u3000-\u30ff\u3400-\u9fff\uf900-\ufaff\uff00-\uff65"
    "\U0001f000-\U0003ffff"
)


@cache
def _words() -> Callable[[str], list[str]]:
    """A word, a line's end, or one other mark. `\\w` would cut words at Hindi's vowel signs."""
    runs = groupby(range(0x10000), lambda code: unicodedata.category(chr(code))[0] in "PSZC")
    spans = [list(codes) for is_mark, codes in runs if is_mark]
    marks = "".join(f"\\u{span[0]:04x}-\\u{span[-1]:04x}" for span in spans)
    letter = f"[^{marks}{UNSPACED}]"
    return re.compile(rf"{letter}+(?:['’\u200c\u200d]{letter}+)*|\n|\S").findall


class Tokenised(NamedTuple):
    names: list[str]  # the different tokens
    codes: np.ndarray  # each token's place among them


def count_tokens(codes: np.ndarray, kinds: int) -> np.ndarray:
    """How often each number below `kinds` occurs."""
    return np.sum([np.bincount(block, minlength=kinds) for block in _blocks(codes)], axis=0)


def tokenise(text: str, level: str) -> Tokenised:
    parts = [unicodedata.normalize("NFC", piece) for piece in pieces(text)]
    if _checked(level) == "words":
        return _numbered(map(_words(), parts))[0]
    seen = np.zeros(0x110000, bool)
    for part in parts:
        seen[_code_points(part)] = True
    places = (seen.cumsum() - 1).astype(_smallest_type(int(seen.sum())))
    codes = np.concatenate([places.take(_code_points(part)) for part in parts])
    return Tokenised(list(map(chr, np.flatnonzero(seen))), codes)


def tokenise_sentences(
    sentences: Sequence[str], level: str, most: int
) -> tuple[Tokenised, np.ndarray]:
    """The first `most` tokens of each, in lower case, and their number. An empty one has one."""
    split = _words() if _checked(level) == "words" else list
    plain = (" ".join(unicodedata.normalize("NFKC", s).casefold().split()) for s in sentences)
    return _numbered(split(sentence)[:most] or [""] for sentence in plain)


def _checked(level: str) -> str:
    if level not in LEVELS:
        raise unknown("data.level", level, LEVELS)
    return level


def _numbered(groups: Iterable[list[str]]) -> tuple[Tokenised, np.ndarray]:
    found: defaultdict[str, int] = defaultdict(count().__next__)
    lengths = []

    def codes() -> Iterator[int]:
        for group in groups:
            lengths.append(len(group))
            yield from map(found.__getitem__, group)

    numbers = np.fromiter(codes(), np.int32)
    return Tokenised(list(found), numbers), np.array(lengths)


def _code_points(text: str) -> np.ndarray:
    return np.frombuffer(text.encode("utf-32-le", "replace"), np.uint32)


def _smallest_type(size: int) -> type:
    if size <= 2**8:
        return np.uint8
    return np.int16 if size <= 2**15 else np.int32


def _blocks(codes: np.ndarray) -> list[np.ndarray]:
    """NumPy widens indices to 8 bytes each, so it gets a few million at a time."""
    return np.array_split(codes, len(codes) // 2**22 + 1)


@dataclass
class Vocabulary(Stored, kind="vocabulary"):
    level: str
    tokens: list[str]  # token k has the number k + 1

    @staticmethod
    def fit(level: str, names: list[str], counts: np.ndarray, size: int) -> "Vocabulary":
        """The `size` commonest. Words seen once stay unknown, so the model meets unknown ones."""
        if not 1 <= size <= MOST_TOKENS:
            raise UserError(f"data.vocabulary must be from 1 to {MOST_TOKENS:,}, got {size:,}")
        common = np.argsort(-counts, kind="stable")[:size]
        least = 2 if level == "words" else 1
        return Vocabulary(level, [names[code] for code in common if counts[code] >= least])

    @property
    def size(self) -> int:
        return len(self.tokens) + 1

    @cached_property
    def _numbers(self) -> dict[str, int]:
        return {token: number for number, token in enumerate(self.tokens, start=1)}

    def encode(self, text: Tokenised, what: str, notes: list[str]) -> np.ndarray:
        numbers = [self._numbers.get(name, UNKNOWN) for name in text.names]
        table: np.ndarray = np.array(numbers, _smallest_type(self.size))
        encoded = np.concatenate([table.take(codes) for codes in _blocks(text.codes)])
        if unseen := len(encoded) - np.count_nonzero(encoded):
            notes.append(
                f"{unseen:,} of the {len(encoded):,} {self.level} in {what} are outside the "
                "vocabulary, and read as one unknown token"
            )
        return encoded

    def decode(self, numbers: Iterable[int], after: str = "") -> str:
        """`after`, and the tokens behind it."""
        tokens = [self.tokens[number - 1] if number else "�" for number in numbers]
        if self.level == "characters":
            return after + "".join(tokens)
        opens, closes = (
            re.compile(f"[{marks}\\s{UNSPACED}-]") for marks in ("(\\[“‘", ".,;:!?)\\]”’")
        )
        text = [after]
        for token in tokens:
            tight = not text[-1] or opens.match(text[-1][-1]) or closes.match(token)
            text.append(token if tight else f" {token}")
        return "".join(text)
