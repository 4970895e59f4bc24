"""handgrad compare: hand-written layers against torch.nn and finite differences."""

import sys
from dataclasses import asdict, fields
from typing import TYPE_CHECKING, Any

from handgrad.checks.options import Options
from handgrad.errors import UserError
from handgrad.pages.terminal import print_table
from handgrad.scripts.main import main
from handgrad.scripts.parser import Parser
from handgrad.storage.files import as_json

if TYPE_CHECKING:
    from handgrad.checks.comparison import Comparison


def parser() -> Parser:
    parser = Parser("handgrad compare", description=__doc__)
    parser.add_argument(
        "layers",
        nargs="*",
        metavar="LAYER",
        help="lstm, gru, rnn, conv, textbook_lstm, ... or your own class as MODULE:CLASS "
        "(default: every built-in one)",
    )
    parser.add_argument("--engine", action="append", help="default: each hand-written one")
    parser.add_argument("--json", action="store_true", help="print JSON instead of a table")
    for option in fields(Options):
        flag, help = f"--{option.name.replace('_', '-')}", option.metadata["help"]
        if option.type is bool:
            parser.add_argument(flag, action="store_true", help=help)
        else:
            parser.add_argument(
                flag,
                type=type(option.default),
                default=option.default,
                choices=option.metadata["choices"],
                help=f"{help} (default: {option.default})",
            )
    return parser


def run(words: list[str]) -> None:
    given = vars(parser().parse_intermixed_args(words))
    names, engines, wants_json = given.pop("layers"), given.pop("engine"), given.pop("json")
    options = Options(**given)
    from handgrad.checks import comparison

    results = [
        comparison.compare(name, engine, options)
        for name in names or comparison.default_names(options)
        for engine in comparison.engines_of(name, engines, options)
    ]
    wrong = [result for result in results if result.first_difference]
    if wants_json:
        print(as_json([_plain(result) for result in results]))
    else:
        print(
            f"Largest errors in {options.dtype} on {options.device}, and forward + backward time\n"
        )
        rows = [row for result in results for row in _rows(result, comparison.KINDS)]
        header = ["layer", "engine", "against", *comparison.KINDS, "ms", "its ms", ""]
        print_table(header, rows, text_columns=3)
        failed = {result.name for result in wrong}
        for result in {r.name: r for r in results if r.not_compared}.values():
            verdict = "not compared with torch.nn" if result.name in failed else result.verdict
            print(f"{result.name}: {verdict} ({result.not_compared})")
    if wrong:
        for result in wrong:
            who = f"{result.name} ({result.engine})" if result.engine else result.name
            print(f"{who} {result.verdict}", file=sys.stderr)
        advice = ""
        if any(_may_differ_on_purpose(result) for result in wrong):
            advice = "; for a class that is meant to differ from torch.nn's, add --against none"
        raise UserError(f"{len(wrong)} of {len(results)} comparisons found a mismatch{advice}")


def _may_differ_on_purpose(result: "Comparison") -> bool:
    """It is the user's own class, and its gradients fit its own forward pass."""
    from handgrad.checks.comparison import NAMES
    from handgrad.checks.finite_differences import TOLERANCE

    is_consistent = all(error <= TOLERANCE for error in result.finite_difference_errors.values())
    return is_consistent and result.reference == "torch.nn" and result.name not in NAMES


def _rows(result: "Comparison", kinds: tuple[str, ...]) -> list[list[str]]:
    from handgrad.checks.finite_differences import TOLERANCE

    rows = []
    for label, errors, limit in (
        (result.reference, result.errors, result.tolerance),
        ("finite diff.", result.finite_difference_errors, TOLERANCE),
    ):
        if label:
            passed = "gradients right" if result.not_compared else "ok"
            verdict = passed if all(error <= limit for error in errors.values()) else "MISMATCH"
            cells = [f"{errors[kind]:.0e}" if kind in errors else "" for kind in kinds]
            rows.append(["", "", label, *cells, "", "", verdict])
    times = [f"{1e3 * s:.2f}" if s else "" for s in (result.seconds, result.reference_seconds)]
    rows[0][:2], rows[0][-3:-1] = (result.name, result.engine or "its own"), times
    return rows


def _plain(result: "Comparison") -> Any:
    difference = result.first_difference and result.first_difference._asdict()
    return asdict(result) | {
        "first_difference": difference,
        "ok": result.ok,
        "verdict": result.verdict,
    }


if __name__ == "__main__":
    main(["compare", *sys.argv[1:]])
