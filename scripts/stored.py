"""The arguments of the commands that open a stored run."""

from pathlib import Path

from handgrad.errors import unknown
from handgrad.inputs.file_format import KEYS
from handgrad.scripts.parser import Parser


def run_parser(command: str, description: str | None) -> Parser:
    parser = Parser(f"handgrad {command}", description=description)
    parser.add_argument("run", metavar="RUN", type=Path, help="a run folder, or a .ckpt file in it")
    parser.add_argument(
        "--trust",
        action="append",
        default=[],
        metavar="MODULE",
        help="let this module, or this .py file, run if the model's class is in it",
    )
    return parser


def take_format_keys(words: list[str], parser: Parser) -> tuple[list[str], dict[str, str]]:
    """Set apart the words that say how a file is written, such as data.encoding=cp1252."""
    known = [f"data.{key}" for key in KEYS]
    parser.epilog = f"As in training, you can add {', '.join(f'{key}=...' for key in known)}"
    rest, format_keys = [], {}
    for word in words:
        key, equals, value = word.partition("=")
        if equals and key in known:
            format_keys[key.removeprefix("data.")] = value
        elif equals and key.startswith("data."):
            raise unknown("key", key, known)
        else:
            rest.append(word)
    return rest, format_keys
