"""handgrad list: the experiments, models, data sets and other choices, a line each."""

import sys
from argparse import ArgumentParser

from handgrad.conf.choices import GROUPS, choices
from handgrad.scripts.main import main


def run(words: list[str]) -> None:
    ArgumentParser("handgrad list", description=__doc__).parse_args(words)
    blocks = [
        "\n".join(f"{f'{group}={name}':<26}{text}" for name, text in choices(group).items())
        for group in GROUPS
    ]
    print("\n\n".join(blocks))


if __name__ == "__main__":
    main(["list", *sys.argv[1:]])
