"""Small training runs, described by `handgrad train`'s own overrides, in a plain loop."""

from functools import cache
from string import ascii_lowercase
from typing import NamedTuple

import torch
import yaml
from torch.nn.functional import cross_entropy

from handgrad.conf.schema import OptimizerConfig
from handgrad.datamodules import DATA, Examples
from handgrad.gradients import GradientWatcher, clip_by_norm_
from handgrad.models.building import build_model
from handgrad.models.data_shape import DataShape
from handgrad.training.optimizers import Schedule, make_optimizer


@cache
def data(name):
    """The training and validation examples of one of these data sets:

    digits     the handwritten digits
    recentN    N steps of noise, whose class is set by the last two steps
    noisyN     the same, but a third of the labels are random
    earlyN     N steps of noise, whose class is set by the first two steps
    """
    if name == "digits":
        parts = DATA.build("digits", val_fraction=0.25).splits
        return tuple(Examples(*parts[name].take(parts[name].rows)) for name in ("train", "val"))
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(4500, int(name.lstrip(ascii_lowercase)), 3, generator=generator)
    y = (x[:, :2] if name.startswith("early") else x[:, -2:]).sum(1).argmax(1)
    if name.startswith("noisy"):
        y[::3] = torch.randint(3, (1500,), generator=generator)
    return Examples(x[:4000], y[:4000]), Examples(x[4000:], y[4000:])


class Result(NamedTuple):
    findings: list
    accuracy: float
    history: object


def settings_of(words):
    """`plant=NAME:NUMBER` damages the starting weights, and a later `model.init` undoes that."""
    settings = {"model": "mlp", "data": "digits", "optimizer": "adamw", "seed": 0, "steps": 600}
    for word in words:
        key, _, value = word.partition("=")
        if key == "model":
            # Only the plain RNN has these keys.
            settings.pop("model.nonlinearity", None)
            settings.pop("model.orthogonal", None)
        if key == "model.init":
            settings.pop("plant", None)
        settings[key] = float(value) if key == "optimizer.lr" else yaml.safe_load(value)
    return settings


def run(words):
    settings = settings_of(words)

    def group(name):
        return {k.partition(".")[2]: v for k, v in settings.items() if k.startswith(f"{name}.")}

    (x, y), validation = data(settings["data"])
    data_shape = DataShape(x.shape[1:], int(y.max()) + 1)
    model = build_model({"name": settings["model"], **group("model")}, data_shape, settings["seed"])
    if "plant" in settings:
        plant(model, *settings["plant"].split(":"))
    usual = {"lr": 0.05} if settings["optimizer"] == "sgd" else {}
    config = OptimizerConfig(settings["optimizer"], **usual | group("optimizer"))
    optimizer = make_optimizer(model, config, fused=True)
    schedule = Schedule(optimizer, config, settings["steps"])
    watcher = GradientWatcher(model, optimizer, total_steps=settings["steps"])
    for _ in range(settings["steps"]):
        batch = torch.randint(len(x), (32,))
        optimizer.zero_grad()
        loss = cross_entropy(model(x[batch]), y[batch])
        loss.backward()
        watcher.observe(loss)
        if not loss.isfinite():
            break
        if limit := settings.get("trainer.gradient_clip_val"):
            clip_by_norm_(model.parameters(), limit)
        optimizer.step()
        schedule.step()
    findings = watcher.close()
    accuracy = (model.eval()(validation.x).argmax(1) == validation.y).float().mean().item()
    return Result(findings, accuracy, watcher.history)


@torch.no_grad()
def plant(model, name, number):
    *hidden, output = (
        module for module in model.modules() if getattr(module, "weight", torch.ones(1)).dim() > 1
    )
    number = float(number)
    if name == "scale":
        for layer in hidden:
            layer.weight *= number
    if name == "off":  # this share of the last hidden layer starts far below zero
        hidden[-1].bias[: round(number * len(hidden[-1].bias))] = -30
    if name == "twins":  # the last hidden layer has only this many different units
        for tensor in (hidden[-1].weight, hidden[-1].bias, output.weight.T):
            tensor.copy_(tensor[torch.arange(len(tensor)) % int(number)])
