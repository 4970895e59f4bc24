"""What every reader does first: find the file, check its size, decode it."""

import codecs
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from handgrad.errors import UserError, unknown

MOST_TEXT_BYTES = 2**31


@dataclass(frozen=True)
class Spelling:
    """What a file cannot always say about itself. Each field is also a `data.` key."""

    encoding: str = "utf-8"
    decimal: str | None = None  # point, comma
    date_order: str | None = None  # dmy, mdy

    def __post_init__(self) -> None:
        for key, known in (("decimal", ("point", "comma")), ("date_order", ("dmy", "mdy"))):
            if getattr(self, key) not in (None, *known):
                raise unknown(f"data.{key}", getattr(self, key), known)


def existing_file(path: str | Path, most_bytes: int) -> Path:
    path = Path(path).expanduser()
    try:
        if not path.is_file():
            raise UserError(f"{path} {'is not a file' if path.exists() else 'does not exist'}")
        size = path.stat().st_size
        path.open("rb").close()
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}") from error
    if size == 0:
        raise UserError(f"{path} is empty")
    if size > most_bytes:
        raise UserError(f"{path} has {size:,} bytes, over the limit of {most_bytes >> 30} GiB")
    return path


def read_text(path: str | Path, encoding: str) -> str:
    """With every kind of line end as a newline, and without a byte-order mark."""
    path = existing_file(path, MOST_TEXT_BYTES)
    fix = "set data.encoding to the file's own, such as cp1252, gb18030 or utf-16"
    try:
        text = path.read_text("utf-8-sig" if codecs.lookup(encoding).name == "utf-8" else encoding)
    except LookupError:
        raise UserError(f"data.encoding={encoding} is not the name of an encoding") from None
    except UnicodeError as error:
        line = getattr(error, "object", b"").count(b"\n", 0, getattr(error, "start", 0)) + 1
        raise UserError(f"{path}, line {line}: this is not {encoding} text: {fix}") from None
    if (place := text.find("\0")) >= 0:
        line = text.count("\n", 0, place) + 1
        raise UserError(f"{path}, line {line}: this has a NUL character: remove it, or {fix}")
    if not text or text.isspace():
        raise UserError(f"{path} is empty")
    return text


def pieces(text: str, size: int = 2**22, marks: str = "\n ") -> Iterator[str]:
    """Parts that end with one of the `marks`, so that no step needs a copy of the whole."""
    start, mark = 0, re.compile(f"[{marks}]")
    while start < len(text):
        found = mark.search(text, start + size)
        end = found.end() if found else len(text)
        yield text[start:end]
        start = end
