"""handgrad evaluate: a trained run's metrics, on its own test data or on a new file."""

import sys
from pathlib import Path

from handgrad.pages.terminal import print_metrics, print_notes
from handgrad.scripts.main import main
from handgrad.scripts.stored import add_device, device_explained, run_parser, take_format_keys
from handgrad.storage.files import as_json
from handgrad.training.process import prepare_for_training


def run(words: list[str]) -> None:
    parser = run_parser("evaluate", __doc__)
    parser.add_argument(
        "input", metavar="INPUT", nargs="?", type=Path, help="data with its targets"
    )
    add_device(parser, default="auto")
    parser.add_argument("--json", action="store_true", help="print JSON")
    words, format_keys = take_format_keys(words, parser)
    options = parser.parse_intermixed_args(words)
    from handgrad.training.evaluation import evaluate

    prepare_for_training()
    with device_explained(options.device):
        metrics, notes = evaluate(
            options.run, options.input, options.trust, options.device, **format_keys
        )
    print_notes(notes, sys.stderr)
    if options.json:
        print(as_json(metrics))
    else:
        print_metrics(metrics)


if __name__ == "__main__":
    main(["evaluate", *sys.argv[1:]])
