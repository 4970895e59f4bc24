"""handgrad list: the experiments, models, data sets, lessons and other choices, a line each."""

import sys

from handgrad.conf.choices import GROUPS, choices
from handgrad.lessons import lessons
from handgrad.scripts.main import main
from handgrad.scripts.parser import Parser


def run(words: list[str]) -> None:
    Parser("handgrad list", description=__doc__).parse_args(words)
    for group in GROUPS:
        for name, description in choices(group).items():
            _print_line(f"{group}={name}", description)
        print()
    for name, description in lessons().items():
        _print_line(f"explain {name}", description)


def _print_line(what_to_type: str, description: str) -> None:
    print(f"{what_to_type:<32}{description}")


if __name__ == "__main__":
    main(["list", *sys.argv[1:]])
