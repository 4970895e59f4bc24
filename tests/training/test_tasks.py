from copy import deepcopy

import pytest
import torch
from lightning import Trainer
from torch import nn
from torch.optim.lr_scheduler import LambdaLR, StepLR

from handgrad.conf.schema import OptimizerConfig
from handgrad.datamodules import Examples, TensorData
from handgrad.models import MLP
from handgrad.training import Classification, Regression
from handgrad.training.optimizers import Schedule, make_optimizer


def quiet_trainer(**options):
    off = ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary")
    return Trainer(accelerator="cpu", **dict.fromkeys(off, False), **options)


def test_regression_learns_and_reports_the_error_over_all_examples():
    x = torch.randn(700, 3)
    y = torch.stack([x[:, 0] * x[:, 1], x[:, 2].abs()], dim=1)
    data = TensorData(Examples(x[:550], y[:550]), Examples(x[550:], y[550:]), batch_size=16)
    task = Regression(MLP(3, [64], 2, engine="manual"), OptimizerConfig(lr=0.02), engine="manual")
    trainer = quiet_trainer(max_epochs=15)
    trainer.fit(task, data)
    (result,) = trainer.test(task, data, verbose=False)
    error = (task(data.preparation.scaler(x[550:])) - y[550:]).detach()
    mse, mae = error.square().mean().item(), error.abs().mean().item()
    wanted = {"test/loss": mse, "test/mae": mae, "test/rmse": mse**0.5}
    assert result == pytest.approx(wanted, rel=1e-5)
    assert result["test/loss"] < 0.1 * y.var()


@pytest.mark.parametrize("algorithm", ["norm", "value"])
def test_training_equals_a_plain_loop(algorithm):
    model, batches = (
        nn.Linear(4, 3),
        [(torch.randn(8, 4), torch.randint(3, (8,))) for _ in range(6)],
    )
    plain = deepcopy(model)
    settings = OptimizerConfig("sgd", lr=0.1, momentum=0.8, weight_decay=0.5, schedule="constant")
    trainer = quiet_trainer(
        max_epochs=1, gradient_clip_val=0.05, gradient_clip_algorithm=algorithm, limit_val_batches=0
    )
    trainer.fit(Classification(model, 3, settings), torch.utils.data.DataLoader(batches, None))
    optimizer = torch.optim.SGD(plain.parameters(), lr=0.1, momentum=0.8)
    for x, y in batches:
        optimizer.zero_grad()
        nn.functional.cross_entropy(plain(x), y).backward()
        getattr(nn.utils, f"clip_grad_{algorithm}_")(plain.parameters(), 0.05)
        plain.weight.grad += 0.5 * plain.weight.detach()  # and none for the bias
        optimizer.step()
    torch.testing.assert_close(model.state_dict(), plain.state_dict())


@pytest.mark.parametrize(
    ("schedule", "warmup", "rates"),
    [
        ("constant", 0.5, [1 / 3, 2 / 3, 1, 1]),
        ("linear", 0, [1, 0.75, 0.5, 0.25]),
        ("cosine", 0.25, [0.5, 1, 0.75, 0.25]),
        ("step", 0, [1, 1, 0.1, 0.01]),
    ],
)
def test_schedules(schedule, warmup, rates):
    settings = OptimizerConfig("adamw", lr=1, schedule=schedule, warmup=warmup)
    optimizer = make_optimizer(nn.Linear(1, 1), settings)
    scheduler = Schedule(optimizer, settings, steps=4)
    for rate in rates:
        assert scheduler.get_last_lr() == pytest.approx([rate, rate])
        optimizer.step()
        scheduler.step()


@pytest.mark.parametrize(
    ("schedule", "final_rate"),
    [
        (None, 0.3),
        (lambda optimizer: StepLR(optimizer, 1, gamma=0.5), 0.075),
        (lambda optimizer: LambdaLR(optimizer, lambda epoch: 1), 0.3),
    ],
)
def test_a_subclass_may_bring_its_own_optimizer(schedule, final_rate):
    class Own(Regression):
        def configure_optimizers(self):
            optimizer = torch.optim.SGD(self.parameters(), lr=0.3)
            return [optimizer], [schedule(optimizer)] if schedule else []

    examples = Examples(torch.randn(40, 2), torch.randn(40, 1))
    trainer = Trainer(accelerator="cpu", max_epochs=2, logger=False, enable_checkpointing=False)
    trainer.fit(Own(torch.nn.Linear(2, 1)), TensorData(examples, examples))
    assert trainer.optimizers[0].param_groups[0]["lr"] == pytest.approx(final_rate)
