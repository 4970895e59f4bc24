"""handgrad describe: each layer's output shape, parameters and receptive field."""

import sys

from omegaconf import DictConfig

from handgrad.conf.launch import checked, class_folders, launch
from handgrad.conf.model_schema import source_name
from handgrad.conf.overrides import SWEEP_FLAGS
from handgrad.pages.terminal import print_notes, print_table
from handgrad.scripts.main import main


def describe(settings: DictConfig) -> None:
    config = checked(settings)
    from handgrad.models.summary import summarise
    from handgrad.training.assembly import assemble

    data, task = assemble(config, class_folders(settings))
    sizes = ", ".join(f"{len(split):,} {name}" for name, split in data.splits.items())
    print(f"{source_name(config.model)} on {config.data['name']} ({data.task}; {sizes})")
    print_notes(data.notes, sys.stdout)
    print()
    rows = [["input", "", _size(data.data_shape.input_shape), "", ""]]
    for layer in summarise(task.model, data.data_shape):
        parameters = f"{layer.parameters:,}" if layer.parameters else ""
        rows.append([layer.name, layer.kind, _size(layer.shape), parameters, _size(layer.field)])
    rows.append(["total", "", "", f"{sum(p.numel() for p in task.parameters()):,}", ""])
    print_table(["layer", "kind", "output", "parameters", "receptive field"], rows, text_columns=2)


def _size(shape: tuple[int, ...]) -> str:
    return "×".join(map(str, shape))


def run(words: list[str]) -> None:
    if not any(word in SWEEP_FLAGS for word in words):
        # An experiment's file may ask for a sweep. Describe its settings once instead.
        words = [*words, "hydra.mode=RUN"]
    launch(describe, words)


if __name__ == "__main__":
    main(["describe", *sys.argv[1:]])
