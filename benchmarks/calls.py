"""The public Python calls, on small and large inputs, beside plain PyTorch where it can."""

import io
from collections.abc import Iterator
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from handgrad.benchmarks.commands import Measurement
from handgrad.benchmarks.measure import Work, interleaved
from handgrad.conf.schema import Config, TrainerConfig
from handgrad.gradients import clip_by_norm_
from handgrad.models import LSTM, MLP, LeNet, convert, receptive_field, revert, trace
from handgrad.models.data_shape import DataShape
from handgrad.models.twins import torch_twin
from handgrad.storage.trained import load
from handgrad.training.run import Run


def _timed(what: str, ours: Work, plain: Work | None = None) -> Measurement:
    """Time handgrad's call, in turns with the plain PyTorch way if there is one."""
    works = {"ours": ours}
    if plain is not None:
        works["plain"] = plain
    times = interleaved(works, torch.device("cpu"), seconds=0.4)
    return Measurement(what, times["ours"], times.get("plain"))


def _there_and_back(model: nn.Module) -> None:
    revert(convert(model))


def _step(model: nn.Module, x: Tensor) -> None:
    model(x).sum().backward()


def _traced(lstm: LSTM, x: Tensor) -> Any:
    with trace(lstm) as steps:
        lstm(x)[0][-1].sum().backward()
    return steps["l0"].grads


def _retained(cell: nn.LSTMCell, x: Tensor) -> Any:
    """The plain way to get what `trace` gives: loop over a cell, and keep every state."""
    states: list[Any] = [None]
    for x_t in x:
        states.append(cell(x_t, states[-1]))
    return torch.autograd.grad(states[-1][0].sum(), [s for state in states[1:] for s in state])


def time_calls() -> Iterator[Measurement]:
    for steps, batch, hidden in ((20, 4, 16), (300, 32, 200)):
        x = torch.randn(steps, batch, 10)
        lstm, cell = LSTM(10, hidden), nn.LSTMCell(10, hidden)
        size = f"{steps} steps of {hidden} units"
        yield _timed(f"trace, {size}", partial(_traced, lstm, x), partial(_retained, cell, x))
    for count in (1, 200):
        layers = nn.ModuleList(nn.LSTM(64, 64) for _ in range(count))
        yield _timed(f"convert and revert, {count} layers", partial(_there_and_back, layers))
    for batch in (8, 512):
        x = torch.randn(batch, 1, 28, 28)
        for model in (MLP(784, [300, 100], 10), LeNet()):
            twin = torch_twin(model, DataShape((1, 28, 28), 10)).train()
            what = f"{type(model).__name__}, forward and backward at batch {batch}"
            yield _timed(what, partial(_step, model, x), partial(_step, twin, x))
    yield _timed("receptive_field", partial(receptive_field, LeNet()))
    for width in (32, 2000):
        model = MLP(width, [width] * 4, 1)
        _step(model, torch.randn(2, width))
        parameters = list(model.parameters())
        yield _timed(
            f"clip_by_norm_, 4 layers of {width}",
            partial(clip_by_norm_, parameters, 1),
            partial(nn.utils.clip_grad_norm_, parameters, 1),
        )
    with TemporaryDirectory() as folder:
        model_settings = {"name": "lstm", "hidden_size": 64}
        config = Config(
            "bench",
            model=model_settings,
            data={"name": "digits"},
            trainer=TrainerConfig("cpu", max_epochs=1),
        )
        with redirect_stdout(io.StringIO()):
            Run(config).fit(Path(folder))
        yield _timed("load", partial(load, folder))
        trained = load(folder)
    plain = torch_twin(trained.model, trained.preparation.data_shape).requires_grad_(False)
    for count in (10, 50_000):
        images = np.random.default_rng(0).integers(17, size=(count, 1, 8, 8), dtype=np.uint8)
        bare = partial(lambda x: plain(torch.from_numpy(x).float()).softmax(1), images)
        yield _timed(f"predict, {count:,} images", partial(trained.predict, images), bare)
