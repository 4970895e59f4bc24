"""handgrad train: one run, or with -m a sweep that ends in a table."""

import sys

from omegaconf import DictConfig

from handgrad.conf.launch import checked, class_folders, is_sweep, launch
from handgrad.scripts.main import main
from handgrad.training.job import RunRequest, start
from handgrad.training.sweep import Sweep


def run(words: list[str]) -> None:
    sweep = Sweep(words)

    def job(settings: DictConfig) -> float | None:
        if is_sweep():
            return sweep.job(settings)
        start(RunRequest(checked(settings), class_folders=class_folders(settings)))
        return None

    with sweep.reported():
        launch(job, words, sweep.claim)


if __name__ == "__main__":
    main(["train", *sys.argv[1:]])
