"""handgrad predict: a trained run's answers for new data, as CSV."""

import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from time import monotonic
from typing import Any

from handgrad.errors import UserError
from handgrad.pages.csv_table import as_csv, column_cells
from handgrad.pages.terminal import print_notes
from handgrad.scripts.main import main
from handgrad.scripts.stored import add_device, device_explained, run_parser, take_format_keys
from handgrad.storage.files import replacing


def run(words: list[str]) -> None:
    parser = run_parser("predict", __doc__)
    parser.add_argument(
        "input", metavar="INPUT", type=Path, help="a file like the training data, or images"
    )
    parser.add_argument("--output", type=Path, help="default: standard output")
    parser.add_argument("--overwrite", action="store_true", help="replace the output if it exists")
    add_device(parser, default="cpu")
    words, format_keys = take_format_keys(words, parser)
    options = parser.parse_intermixed_args(words)
    source = options.input.expanduser()
    output = options.output.expanduser() if options.output else None
    if output and output.exists():
        if source.exists() and output.samefile(source):
            raise UserError(f"{output} is the input: choose another --output")
        if not options.overwrite:
            raise UserError(f"{output} exists: choose another --output, or add --overwrite")
    from handgrad.storage.trained import load

    with device_explained(options.device):
        trained = load(options.run, options.trust, options.device)
        if output and output.resolve() == Path(trained.config["data"].get("path", "")).resolve():
            raise UserError(f"{output} is the run's training data: choose another --output")
        _write(_as_text(trained.predictions(source, **format_keys)), output)
    print_notes(trained.notes, sys.stderr)


def _write(text: Iterable[str], output: Path | None) -> None:
    if output:
        with replacing(output) as file:
            file.writelines(piece.encode(errors="backslashreplace") for piece in text)
        print(f"Predictions: {output}")
    else:
        sys.stdout.writelines(text)


def _as_text(batches: Iterable[dict[str, Any]]) -> Iterator[str]:
    """The CSV, one batch at a time. Every ten seconds, progress goes to standard error."""
    rows_done = 0
    reported_at = monotonic()
    for batch in batches:
        if rows_done == 0:
            yield as_csv([batch.keys()])
        columns = [column_cells(values) for values in batch.values()]
        yield as_csv(zip(*columns, strict=True))
        rows_done += len(columns[0])
        if monotonic() - reported_at > 10:
            print(f"{rows_done:,} rows so far", file=sys.stderr)
            reported_at = monotonic()


if __name__ == "__main__":
    main(["predict", *sys.argv[1:]])
