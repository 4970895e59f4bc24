"""The arguments of the commands that open a stored run."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from handgrad.conf.schema import ACCELERATORS
from handgrad.errors import UserError, unknown
from handgrad.inputs.file_format import KEYS
from handgrad.pages.terminal import print_notes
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


def add_device(parser: Parser, default: str) -> None:
    parser.add_argument(
        "--device",
        choices=ACCELERATORS,
        default=default,
        help=f"auto takes a CUDA GPU if there is one (default: {default})",
    )


@contextmanager
def device_explained(name: str) -> Iterator[None]:
    """Say in one line if memory runs out, or if a GPU was there and could not be used."""
    from handgrad.devices.choice import unused_gpu
    from handgrad.devices.memory import is_out_of_memory

    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
        fix = "use a smaller input" if name == "cpu" else "use --device cpu"
        raise UserError(f"out of memory: {fix}") from error
    print_notes(unused_gpu(name), sys.stderr)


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
