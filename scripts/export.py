"""handgrad export: a trained run's weights for plain torch.nn, and the model as ONNX."""

import sys
from pathlib import Path

from handgrad.errors import UserError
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
    data_shape, model = trained.preparation.data_shape, trained.model.float()
    twin = export.equal_twin(model, data_shape)
    contents = {
        "state_dict.pt": (export.weights_file(twin), "weights for the layers above"),
        "preparation.json": (
            files.as_json(trained.preparation.for_export()).encode(),
            "the models take and give prepared values, and this says how to get them",
        ),
    }
    if not options.no_onnx:
        contents["model.onnx"] = export.onnx_file(twin, model, data_shape)
    for name in [*contents, "model.onnx"] if options.output else ():
        if (folder / name).exists():
            raise UserError(f"{folder / name} exists: choose another --output")
    print(twin, end="\n\n")
    if export.remove_outdated_onnx(folder, contents["state_dict.pt"][0]) and options.no_onnx:
        print(f"{folder / 'model.onnx'}: removed, since it held other weights")
    for name, (content, remark) in contents.items():
        with files.replacing(folder / name) as file:
            file.write(content)
        print(f"{folder / name}: {remark}")


if __name__ == "__main__":
    main(["export", *sys.argv[1:]])
