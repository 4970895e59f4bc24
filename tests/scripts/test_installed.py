"""Installed outside the checkout, in a folder that it cannot write to."""

import shutil
import site
import subprocess
import sys
import venv
from pathlib import Path

import pytest

from processes import begin, end, without_privilege
from support import ROOT


def call(*words):
    subprocess.run(words, check=True, capture_output=True)


@pytest.mark.parametrize("source", ["wheel", pytest.param("git", marks=pytest.mark.long)])
def test_it_trains_compares_and_reports(source, tmp_path):
    left_out = shutil.ignore_patterns(".*", "__pycache__", "*.egg-info", "outputs", "build")
    shutil.copytree(ROOT, "copy", ignore=left_out)
    venv.create("env")
    (packages,) = Path("env/lib").glob("*/site-packages")
    (packages / "dependencies.pth").write_text("\n".join(site.getsitepackages()))
    pip, offline = (
        [sys.executable, "-m", "pip"],
        ["--no-deps", "--no-index", "--no-build-isolation"],
    )
    if source == "git":
        call("git", "init", "copy")
        call("git", "-C", "copy", "add", ".")
        call(
            "git",
            "-C",
            "copy",
            "-c",
            "user.name=test",
            "-c",
            "user.email=test@localhost",
            "commit",
            "-m",
            "Copy",
        )
    call(
        *pip,
        "wheel",
        *offline,
        f"git+{(tmp_path / 'copy').as_uri()}" if source == "git" else "./copy",
    )
    shutil.rmtree("copy")
    call(
        *pip,
        "--python",
        "env/bin/python",
        "install",
        *offline,
        "--ignore-installed",
        *Path().glob("*.whl"),
    )
    for folder in (packages / "handgrad").glob("**/"):
        folder.chmod(0o555)
    before = sorted((packages / "handgrad").rglob("*"))

    def handgrad(*words):
        env = {"XDG_CACHE_HOME": str(tmp_path / "cache")}
        return end(
            begin(*words, command=["env/bin/handgrad"], env=env, preexec_fn=without_privilege)
        )

    assert (
        "engine compiled"
        in handgrad("train", "trainer=cpu", "trainer.max_epochs=1", "run_dir=run")[0]
    )
    out, err = handgrad("compare", "lstm", "--dtype", "float32")
    assert "compiled" in out
    assert "float32" not in err  # the first command's kernels were kept
    assert "Report:" in handgrad("report", "run")[0]
    assert "explain gates" in handgrad("list")[0]
    assert sorted((packages / "handgrad").rglob("*")) == before
    assert list((tmp_path / "cache").rglob("*.nbi"))
