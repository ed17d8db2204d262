"""The package as users get it: in a new environment, away from the checkout."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]


def call(*command, **options):
    return subprocess.run(
        list(map(str, command)), check=True, stdout=subprocess.PIPE, text=True, **options
    ).stdout


def test_the_built_in_job_runs_from_a_wheel_and_from_a_git_url(tmp_path):
    for name in call("git", "ls-files", "--cached", "--others", "--exclude-standard", cwd=ROOT).splitlines():
        if (ROOT / name).is_file():
            (copy := tmp_path / "source" / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, copy)
    git = ["git", "-C", "source", "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for words in (["init"], ["add", "."], ["commit", "-m", "Test"]):
        call(*git, *words)
    call(sys.executable, "-m", "build", "--outdir", "dist", "source")
    call(sys.executable, "-m", "venv", "env")

    [wheel] = Path("dist").glob("*.whl")
    for number, source in enumerate([wheel, f"git+{(tmp_path / 'source').as_uri()}"]):
        call("env/bin/pip", "install", "--no-compile", "-c", ROOT / "constraints.txt", source)
        job = ["-m", "gossipjob.examples.gpt", "--steps", 20]
        assert "validation loss" in call("env/bin/gossipjob", "run", "--workers", 2, "--out", number, *job)
        assert json.loads(Path(f"{number}/summary.json").read_text())["val_loss"] < 4
        call("env/bin/pip", "uninstall", "--yes", "gossipjob")
