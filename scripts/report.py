"""handgrad report: the diagnosis of one or more runs, and one HTML page with their pictures."""

import sys
from pathlib import Path

from handgrad.errors import UserError
from handgrad.pages.terminal import print_findings
from handgrad.scripts.main import main
from handgrad.scripts.parser import Parser
from handgrad.storage.files import write_text


def run(words: list[str]) -> None:
    parser = Parser("handgrad report", description=__doc__)
    parser.add_argument(
        "runs", nargs="+", metavar="RUN", type=Path, help="a run folder, or a folder of them"
    )
    parser.add_argument(
        "--output", type=Path, help="default: report.html, in RUN if there is one RUN"
    )
    options = parser.parse_intermixed_args(words)
    from handgrad.pages import report
    from handgrad.pages.runs import read_runs

    folders = [folder.expanduser() for folder in options.runs]
    runs = read_runs(folders)
    default_folder = folders[0] if len(folders) == 1 else Path()
    output = options.output or default_folder / "report.html"
    if output.exists() and not (output.is_file() and report.MARK.encode() in output.read_bytes()):
        raise UserError(f"{output} exists and is not a report: choose another --output")
    for stored in runs:
        print(stored.label if stored.ended else f"{stored.label} (not finished)")
        print_findings(stored.findings, tracked=bool(stored.histories))
    write_text(output, report.render(runs))
    print(f"Report: {output}")


if __name__ == "__main__":
    main(["report", *sys.argv[1:]])
