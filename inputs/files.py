"""What every reader does first: find the file, check its size, decode it."""

import re
from collections.abc import Iterator
from pathlib import Path

from handgrad.errors import UserError

MOST_TEXT_BYTES = 2**31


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
    return read_as_utf8(path, encoding).decode()


def read_as_utf8(path: str | Path, encoding: str) -> bytes:
    """With every kind of line end as a newline, and without a byte-order mark."""
    path = existing_file(path, MOST_TEXT_BYTES)
    fix = "set data.encoding to the file's own, such as cp1252, gb18030 or utf-16"
    content = path.read_bytes()
    try:
        if encoding != "utf-8" or not content.isascii():  # or two copies would change nothing
            content = content.decode(encoding).removeprefix("\ufeff").encode()
    except LookupError:
        raise UserError(f"data.encoding={encoding} is not the name of an encoding") from None
    except UnicodeError as error:
        line = content.count(b"\n", 0, getattr(error, "start", 0)) + 1
        raise UserError(f"{path}, line {line}: this is not {encoding} text: {fix}") from None
    if b"\r" in content:
        content = content.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
    if (place := content.find(b"\0")) >= 0:
        line = content.count(b"\n", 0, place) + 1
        raise UserError(f"{path}, line {line}: this has a NUL character: remove it, or {fix}")
    if not content or content.isspace():
        raise UserError(f"{path} is empty")
    return content


def pieces(text: str, size: int = 2**22) -> Iterator[str]:
    """Parts that end with a space or a newline, so that no step needs a copy of the whole."""
    start, mark = 0, re.compile("[\n ]")
    while start < len(text):
        found = mark.search(text, start + size)
        end = found.end() if found else len(text)
        yield text[start:end]
        start = end
