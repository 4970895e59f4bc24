"""handgrad export: a trained run's weights for plain torch.nn, and the model as ONNX."""

import sys
from pathlib import Path

from handgrad.scripts.main import main
from handgrad.scripts.stored import run_parser
from handgrad.storage import files


def run(words: list[str]) -> None:
    parser = run_parser("export", __doc__)
    parser.add_argument(
        "--output", type=Path, help="a folder without an export (default: RUN/export)"
    )
    parser.add_argument("--no-onnx", action="store_true", help="write the weights alone")
    options = parser.parse_args(words)
    from handgrad.storage import export
    from handgrad.storage.trained import load

    trained = load(options.run, options.trust)
    beside = options.run.parent if options.run.is_file() else options.run
    folder = (options.output or beside / "export").expanduser()
    twin, exported = export.make_files(trained, with_onnx=not options.no_onnx)
    if options.output:
        export.require_no_export(folder)
    print(twin, end="\n\n")
    removed = export.remove_outdated_onnx(folder, exported[export.WEIGHTS].content)
    if removed and options.no_onnx:
        print(f"{folder / export.ONNX}: removed, since it held other weights")
    for name, file in exported.items():
        files.write_bytes(folder / name, file.content)
        print(f"{folder / name}: {file.remark}")


if __name__ == "__main__":
    main(["export", *sys.argv[1:]])
