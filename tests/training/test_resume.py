import json
import os
import random
import resource
import shutil
import signal
import time
from pathlib import Path

import pytest
import torch
import yaml
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.plugins.hparams.metadata import parse_session_start_info_plugin_data

from handgrad.storage import checkpoint as stored
from handgrad.storage import files
from processes import (
    assert_identical,
    begin,
    checkpoint,
    end,
    left_behind,
    metrics,
    wait_until,
    without_privilege,
)
from samples import VERSE, plants

ALWAYS = "trainer.checkpoint_minutes=0"
NOISY = [
    "trainer=cpu",
    "model.dropout=0.2",
    "model.num_layers=2",
    "model.hidden_size=16",
    "data.shift=1",
]


class Crash(BaseException):
    pass


def crash(monkeypatch, train, words, at):
    """Train until just before the `at`-th checkpoint file would be written."""
    saves = iter(range(1, 10**6))

    def replacing(path):
        if next(saves) == at:
            raise Crash
        return files.replacing(path)

    with monkeypatch.context() as patch:
        patch.setattr(stored, "replacing", replacing)
        with pytest.raises(Crash):
            train(*words)


def curve(run, tag):
    return [(e.step, e.value) for e in EventAccumulator(run).Reload().Scalars(tag)]


CASES = {
    "nothing saved": (NOISY, 1),
    "between best and last": (NOISY, 2),
    "end of an epoch": (NOISY, 3),
    "within an epoch": ([*NOISY, ALWAYS, "trainer.accumulate_grad_batches=2"], 30),
    "carried state": (
        ["data=text", "data.path=v.txt", "data.batch_size=4", "model.dropout=0.1", ALWAYS],
        31,
    ),
    "batch norm, SGD": (["model=mlp", "model.batch_norm=true", "optimizer=sgd", ALWAYS], 41),
}


@pytest.mark.parametrize("case", CASES)
def test_a_resumed_run_equals_an_uninterrupted_one(train, handgrad, monkeypatch, case):
    Path("v.txt").write_text(VERSE)
    words = [*CASES[case][0], "trainer.max_epochs=3"]
    train(*(word for word in words if word != ALWAYS), folder="whole")
    crash(monkeypatch, train, words, at=CASES[case][1])
    shutil.move("run", "moved")
    torch.manual_seed(99)
    outcome = handgrad("resume", "moved", "trainer.checkpoint_minutes=2")
    assert not outcome.failed, outcome.err
    assert_identical("moved", "whole")
    for tag in ("train/loss", "val/loss", "train/lr"):
        assert curve("moved", tag) == curve("whole", tag)
    records = map(json.loads, Path("moved/gradients.jsonl").read_text().splitlines())
    steps = [record["step"] for record in records if "peak" in record]
    assert steps == sorted(set(steps))
    assert steps[0] == 0


def test_a_finished_run_can_be_extended(train, handgrad):
    words = ["model=mlp", "model.dropout=0.1", "optimizer.schedule=constant"]
    train(*words, "trainer.max_epochs=3", folder="whole")
    train(*words)
    before = Path("run/metrics.json").read_bytes()
    assert "has finished" in handgrad("resume", "run").out
    assert Path("run/metrics.json").read_bytes() == before
    assert not handgrad("resume", "run", "trainer.max_epochs=3").failed
    assert_identical("run", "whole")
    assert "has done 3 epochs" in handgrad("resume", "run", "trainer.max_epochs=2").err
    assert not handgrad("resume", "run", "trainer.max_epochs=4", "optimizer.lr=0").failed
    torch.testing.assert_close(checkpoint("run")["state_dict"], checkpoint("whole")["state_dict"])


@pytest.mark.parametrize(
    "words", [["trainer.max_epochs=2"], ["trainer.max_epochs=99", "trainer.patience=1"]]
)
def test_a_kill_after_the_last_epoch_trains_no_further(train, handgrad, words):
    train("model=mlp", "gradients=none", *words)
    shutil.copytree("run", "whole")
    Path("run/metrics.json").unlink()
    assert not handgrad("resume", "run").failed
    assert_identical("run", "whole")


def test_what_resume_refuses(train, handgrad):
    def refusal(*words):
        outcome = handgrad("resume", "run", "trainer.max_epochs=3", *words)
        assert outcome.failed
        assert metrics("run") == before
        return outcome.err

    plants().to_csv("t.csv", index=False)
    train("model=mlp", "data=table", "data.path=t.csv", "data.target=kind", "trainer.max_epochs=2")
    before = metrics("run")
    assert "seed cannot change" in refusal("seed=1")
    assert "did you mean 'trainer.patience'" in refusal("trainer.patiens=1")
    assert "patience" in refusal("trainer.patience=soon")
    plants().replace("Fern", "Fir").to_csv("other.csv", index=False)
    assert "data has changed" in refusal("data.path=other.csv")
    last = Path("run/checkpoints/last.ckpt")
    whole = last.read_bytes()
    for damaged in (whole[: len(whole) // 2], b"", whole[:50_000] + b"x" * 9 + whole[50_009:]):
        last.write_bytes(damaged)
        assert "last.ckpt is truncated or damaged" in refusal()
    last.unlink()
    assert "last.ckpt is missing" in refusal()
    torch.save(checkpoint("run", "best") | {"format_version": stored.FORMAT_VERSION + 1}, last)
    assert "a later handgrad" in refusal()
    last.write_bytes(whole)
    shutil.move("t.csv", "moved.csv")
    assert not handgrad("resume", "run", "trainer.max_epochs=3", "data.path=moved.csv").failed


class Trap:
    def __reduce__(self):
        return os.mkdir, ("sprung",)


def test_someone_elses_run_folder_runs_none_of_their_code(train, handgrad):
    train("model=mlp", "gradients=none")
    settings, best = yaml.safe_load(Path("run/config.yaml").read_text()), checkpoint("run", "best")
    Path("theirs.py").write_text("import os; os.mkdir('sprung')")
    models = [
        {"name": "theirs:Net"},
        {"name": "./theirs.py:Net"},
        {"name": "mlp", "_target_": "theirs.Net"},
    ]
    texts = [yaml.safe_dump(settings | {"model": model}) for model in models]
    for text in (*texts, "model: !!python/object/apply:os.mkdir [sprung]"):
        Path("run/config.yaml").write_text(text)
        assert handgrad("resume", "run", "trainer.max_epochs=2").failed
        handgrad("report", "run")
    for change in (
        {"trap": Trap()},
        *({"config": settings | {"model": model}} for model in models),
    ):
        torch.save(best | change, "run/checkpoints/best.ckpt")
        assert all(handgrad(command, "run").failed for command in ("evaluate", "export", "sample"))
    assert not Path("sprung").exists()


def test_the_users_own_model_resumes(train, handgrad):
    Path("mine/model").mkdir(parents=True)
    Path("mine/model/own.yaml").write_text("name: resumed_net:Net")
    Path("mine/resumed_net.py").write_text(
        "import random, numpy, torch\n"
        "class Net(torch.nn.Linear):\n"
        "    def __init__(self, input_size, output_size): super().__init__(input_size, "
        "output_size)\n"
        "    def forward(self, x):\n"
        "        noise = random.random() * numpy.random.rand() if self.training else 0\n"
        "        return super().forward(x.flatten(1) + noise)\n"
    )
    words = ["-cd", "mine", "model=own", "optimizer.schedule=constant"]
    train(*words)
    train(*words, "trainer.max_epochs=2", folder="whole")
    assert not handgrad(
        "resume", "run", "trainer.max_epochs=2", "--trust", "mine/resumed_net.py"
    ).failed
    assert_identical("run", "whole")


KILLED = [*NOISY, "data.num_workers=2", "trainer.max_epochs=4"]


def freeze_during_a_save(process, partial, saves):
    """Wait for this many saves to begin, and stop the process while `partial` is being written."""
    for _ in range(saves):
        wait_until(lambda: not partial.exists(), process)
        wait_until(partial.exists, process)
    while True:
        process.send_signal(signal.SIGSTOP)
        os.waitpid(process.pid, os.WUNTRACED)
        if partial.exists():
            return
        # That save ended before the process stopped, so try the next one.
        process.send_signal(signal.SIGCONT)
        wait_until(partial.exists, process)


@pytest.mark.parametrize(
    "moments", [range(3), pytest.param(range(3, 30), marks=pytest.mark.long)], ids=["few", "many"]
)
def test_sigkill(train, handgrad, moments):
    """Every third kill comes while a checkpoint is being written."""
    started = time.monotonic()
    train(*KILLED, ALWAYS, folder="whole")
    seconds, in_a_save = time.monotonic() - started, 0
    for moment in moments:
        run, draw = Path(f"run{moment}"), random.Random(moment)
        process = begin("train", *KILLED, ALWAYS, f"run_dir={run}")
        wait_until((run / "run.json").exists, process)
        partial = run / "checkpoints/.last.ckpt.partial"
        if moment % 3 == 0:
            freeze_during_a_save(process, partial, saves=draw.randrange(1, 40))
        else:
            training_seconds = metrics("whole", "train/seconds")["train/seconds"]
            time.sleep(draw.uniform(0, 0.7 * min(seconds, training_seconds + 1)))
        process.kill()
        process.wait()
        if partial.exists():
            in_a_save += 1
        outcome = handgrad("resume", run, "trainer.checkpoint_minutes=2")
        assert not outcome.failed, outcome.err
        assert_identical(run, "whole")
    assert in_a_save >= len(moments) // 3
    assert not left_behind()


@pytest.mark.parametrize(
    ("sent", "words"),
    [
        (signal.SIGINT, ["data.num_workers=1"]),
        (signal.SIGTERM, ["trainer=ddp"]),
        pytest.param(signal.SIGTERM, ["data.num_workers=1"], marks=pytest.mark.long),
        pytest.param(signal.SIGINT, ["trainer=ddp"], marks=pytest.mark.long),
    ],
)
def test_a_signal_saves_and_names_the_way_back(handgrad, sent, words):
    words = ["train", *NOISY[1:], "trainer.accelerator=cpu", "trainer.max_epochs=999", *words]
    process = begin(*words, "run_dir=run", start_new_session=True)
    wait_until(Path("run/checkpoints/last.ckpt").exists, process)
    assert "in use by another process" in handgrad("resume", "run").err
    os.killpg(process.pid, sent)  # as a terminal or a scheduler does
    out, err = end(process, 128 + sent)
    assert out.endswith("To go on: handgrad resume run\n")
    assert "Traceback" not in err
    assert not left_behind(seconds=0)
    assert checkpoint("run")["global_step"] > 0


def test_a_full_disk_and_an_unwritable_folder(train):
    train("model=mlp")
    saved = Path("run/checkpoints/last.ckpt").read_bytes()

    def fill_the_disk():
        resource.setrlimit(resource.RLIMIT_FSIZE, (len(saved) // 2,) * 2)

    _, err = end(begin("resume", "run", "trainer.max_epochs=2", preexec_fn=fill_the_disk), 1)
    assert err.startswith("error: cannot write run/checkpoints/")
    assert len(err.splitlines()) == 1
    Path("run").chmod(0o555)
    _, err = end(begin("resume", "run", preexec_fn=without_privilege), 1)
    assert err == "error: cannot write to run: Permission denied\n"
    assert Path("run/checkpoints/last.ckpt").read_bytes() == saved


@pytest.mark.long
def test_eight_runs_started_together_get_eight_folders():
    words = ["train", "model=mlp", "gradients=none", "trainer=cpu", "trainer.max_epochs=1"]
    for process in [begin(*words) for _ in range(8)]:
        end(process)
    assert len(list(Path("outputs").glob("*/*/metrics.json"))) == 8


@pytest.mark.parametrize("engine", ["autograd", "manual", "compiled"])
def test_mixed_precision_accumulation_and_clipping_together(train, engine):
    words = [
        f"model.engine={engine}",
        "trainer.gradient_clip_val=0.1",
        "optimizer=sgd",
        "optimizer.lr=1",
    ]
    words += ["data.val_fraction=0.11"]  # 1,280 examples: both runs take the same 20 steps
    train(*words, "data.batch_size=64", folder="plain")
    train(*words, "trainer.precision=bf16-mixed", "trainer.accumulate_grad_batches=2")
    ours, plain = (dict(curve(run, "grad_norm/total")) for run in ("run", "plain"))
    assert ours == pytest.approx(plain, rel=0.05)
    assert max(ours.values()) > 0.15
    assert max(size for _, size in curve("run", "grad_norm/total_clipped")) == pytest.approx(0.1)


def test_running_out_of_memory_names_the_settings(handgrad):
    Path("greedy.py").write_text(
        "import torch\n"
        "class Net(torch.nn.Linear):\n"
        "    def __init__(self): super().__init__(64, 10)\n"
        "    def forward(self, x):\n"
        "        torch.empty(2**60 if self.training else 1, dtype=torch.uint8)\n"
        "        return super().forward(x.flatten(1))\n"
    )
    Path("model").mkdir()
    Path("model/greedy.yaml").write_text("name: greedy:Net")
    assert (
        "out of memory: lower data.batch_size" in handgrad("train", "-cd", ".", "model=greedy").err
    )
    Path("v.txt").write_text(VERSE)
    absurd = handgrad("train", "data=text", "data.path=v.txt", "data.batch_size=1000000000")
    assert "lower data.batch_size or data.steps or model.hidden_size" in absurd.err


@pytest.mark.parametrize("optimizer", ["adamw", "sgd"])
@pytest.mark.parametrize(("first", "second"), [("auto", "manual"), ("manual", "auto")])
def test_another_engine_goes_on_with_the_same_moments(train, handgrad, optimizer, first, second):
    words = ["model=lenet", f"optimizer={optimizer}", f"model.engine={first}", "gradients=none"]
    train(*words, "data.batch_size=64", "data.val_fraction=0.9", "trainer.precision=64-true")
    shutil.copytree("run", "unchanged")
    assert not handgrad("resume", "unchanged", "trainer.max_epochs=2").failed
    assert not handgrad("resume", "run", "trainer.max_epochs=2", f"model.engine={second}").failed
    engine = json.loads(Path("run/run.json").read_text())["engine"]
    assert engine == {"auto": "torch", "manual": "manual"}[second]
    torch.testing.assert_close(
        checkpoint("run")["state_dict"], checkpoint("unchanged")["state_dict"]
    )


def test_hparams_show_the_settings_that_gave_the_results(train, handgrad, monkeypatch):
    def shown():
        events = EventAccumulator("run").Reload()
        content = events.PluginTagToContent("hparams")["_hparams_/session_start_info"]
        hparams = parse_session_start_info_plugin_data(content).hparams
        results = curve("run", "test/loss") if "test/loss" in events.Tags()["scalars"] else []
        return hparams["optimizer.lr"].number_value, [value for _, value in results]

    train("model=mlp")
    assert not handgrad("resume", "run", "optimizer.lr=0.001", "trainer.max_epochs=3").failed
    assert shown() == (0.001, [pytest.approx(metrics("run")["test/loss"])])
    words = ["resume", "run", "optimizer.lr=0.002", "trainer.max_epochs=5"]
    crash(monkeypatch, handgrad, words, at=1)
    assert shown() == (0.002, [])


@pytest.mark.parametrize("lr", [0.01, 0], ids=["last is the best", "an earlier one was"])
@pytest.mark.parametrize("lose", [Path.unlink, lambda path: path.write_bytes(b"PK")])
def test_a_lost_best_checkpoint_does_not_strand_the_run(train, handgrad, lose, lr):
    train("model=mlp", "gradients=none", "trainer.max_epochs=2", f"optimizer.lr={lr}")
    lose(Path("run/checkpoints/best.ckpt"))
    outcome = handgrad("resume", "run", "trainer.max_epochs=3", "optimizer.lr=0")
    assert not outcome.failed, outcome.err
    assert ("restored" if lr else "chosen from here on") in outcome.out
    scores = json.loads(handgrad("evaluate", "run", "--json").out)
    assert scores["test/loss"] == pytest.approx(metrics("run")["test/loss"])


def test_an_export_never_leaves_an_older_onnx_file(train, handgrad):
    train("model=mlp", "gradients=none")
    onnx = Path("run/export/model.onnx")
    handgrad("export", "run")
    handgrad("export", "run", "--no-onnx")
    assert onnx.exists()
    handgrad("resume", "run", "trainer.max_epochs=3")
    assert "removed" in handgrad("export", "run", "--no-onnx").out
    assert not onnx.exists()


@pytest.mark.parametrize(
    "precision", ["bf16-mixed", pytest.param("16-mixed", marks=pytest.mark.long)]
)
def test_torchs_lstm_in_mixed_precision_on_an_older_processor(monkeypatch, precision):
    monkeypatch.setenv("ONEDNN_MAX_CPU_ISA", "AVX2")
    words = ["model=torch_lstm", f"trainer.precision={precision}", "trainer.max_epochs=1"]
    end(begin("train", "trainer=cpu", "gradients=none", *words, "run_dir=run"))
    out, _ = end(begin("evaluate", "run", "--json", "--device", "cpu"))
    assert json.loads(out)["test/loss"] == pytest.approx(metrics("run")["test/loss"])
