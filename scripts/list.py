"""handgrad list: the experiments, models, data sets, lessons and other choices, a line each."""

import sys

from handgrad.conf.choices import GROUPS, choices
from handgrad.lessons import lessons
from handgrad.scripts.main import main
from handgrad.scripts.parser import Parser


def run(words: list[str]) -> None:
    Parser("handgrad list", description=__doc__).parse_args(words)
    blocks = [
        "\n".join(f"{f'{group}={name}':<32}{text}" for name, text in choices(group).items())
        for group in GROUPS
    ]
    blocks.append("\n".join(f"{f'explain {name}':<32}{text}" for name, text in lessons().items()))
    print("\n\n".join(blocks))


if __name__ == "__main__":
    main(["list", *sys.argv[1:]])
