"""handgrad list: the experiments, models, data sets and other choices, a line each."""

import sys

from handgrad.conf.choices import GROUPS, choices
from handgrad.scripts.main import main
from handgrad.scripts.output import Parser


def run(words: list[str]) -> None:
    Parser("handgrad list", description=__doc__).parse_args(words)
    blocks = [
        "\n".join(f"{f'{group}={name}':<26}{text}" for name, text in choices(group).items())
        for group in GROUPS
    ]
    print("\n\n".join(blocks))


if __name__ == "__main__":
    main(["list", *sys.argv[1:]])
