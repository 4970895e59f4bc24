"""handgrad derive: print a cell's backward pass as Python, in the names of its own source."""

import sys

from handgrad.errors import require_positive
from handgrad.scripts.main import main
from handgrad.scripts.parser import Parser


def parser() -> Parser:
    parser = Parser("handgrad derive", description=__doc__)
    add = parser.add_argument
    add("cell", help="FILE.py:CLASS, MODULE:CLASS, or a published cell such as lem")
    add("--input-size", type=int, default=10, help="the class's first argument (default: 10)")
    add("--hidden-size", type=int, default=24, help="its second argument (default: 24)")
    add("--eval", action="store_true", help="in evaluation mode, and so without dropout")
    return parser


def run(words: list[str]) -> None:
    options = parser().parse_args(words)
    require_positive(**{"--input-size": options.input_size, "--hidden-size": options.hidden_size})
    import torch

    from handgrad.models.cell_model import TRIAL_BATCH, construct, find_cell
    from handgrad.models.recurrent.module import RecurrentModule
    from handgrad.models.recurrent.plain.deriving import backward_source
    from handgrad.models.recurrent.plain.from_equations import EquationsCell

    cell = construct(find_cell(options.cell), options.input_size, options.hidden_size, {})
    if isinstance(cell, RecurrentModule):
        cell = EquationsCell(cell)
    x = torch.randn(TRIAL_BATCH, options.input_size)
    print(f"# For {options.input_size} inputs and {options.hidden_size} hidden units.")
    print(backward_source(cell.train(not options.eval), x), end="")


if __name__ == "__main__":
    main(["derive", *sys.argv[1:]])
