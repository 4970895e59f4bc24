"""handgrad explain: a worked example, step by step. Its last line shows the inputs to change."""

import ast
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

from handgrad.errors import UserError
from handgrad.lessons import explain, lessons
from handgrad.scripts.main import main
from handgrad.scripts.parser import Parser
from handgrad.storage.files import write_bytes
from handgrad.storage.folders import OUTPUTS


def run(words: list[str]) -> None:
    parser = Parser("handgrad explain", description=__doc__)
    parser.add_argument("lesson", metavar="LESSON", help=", ".join(lessons()))
    parser.add_argument("inputs", metavar="NAME=VALUE", nargs="*", help="such as n=20 or x=[1,2]")
    parser.add_argument(
        "--output", type=Path, help="a new .png file (default: outputs/lessons/LESSON.png)"
    )
    options = parser.parse_intermixed_args(words)
    if options.output and options.output.expanduser().exists():
        raise UserError(f"{options.output} exists: choose another --output")
    page = explain(options.lesson, **dict(map(_input, options.inputs)))
    print(page)
    if png := page.png():
        path = (options.output or OUTPUTS / "lessons" / f"{options.lesson}.png").expanduser()
        write_bytes(path, png)
        print(f"Picture: {path}")


def _input(word: str) -> tuple[str, Any]:
    name, equals, value = word.partition("=")
    if not equals:
        raise UserError(f"cannot read {word!r}: write NAME=VALUE")
    with suppress(ValueError, SyntaxError):
        return name, ast.literal_eval(value)
    return name, value


if __name__ == "__main__":
    main(["explain", *sys.argv[1:]])
