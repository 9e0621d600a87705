"""Run the demo's commands as a user would, and print each command first."""

import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from gpushard.base import Error, UsageError
from gpushard.commands.demo import simulate

_TRAINING_ROWS = 3000
_ROWS = 6000


def run(folder: str | None) -> None:
    """Run the demo in `folder`, which must be new or empty, or else in a temporary folder."""
    if folder is None:
        with tempfile.TemporaryDirectory(prefix="gpushard-demo-") as temporary:
            _tour(Path(temporary))
        print("To keep the files and the example worker, use `gpushard demo --folder DIR`.")
        return
    if os.path.exists(folder) and (not os.path.isdir(folder) or os.listdir(folder)):
        raise UsageError(f"{folder} exists and is not an empty folder. Name a new one.")
    os.makedirs(folder, exist_ok=True)
    _tour(Path(folder))


def _tour(folder: Path) -> None:
    print(f"Writing {_ROWS:,} rows of simulated nanopore features. They are not real data.")
    (folder / "training.tsv").write_text("".join(simulate.rows(_TRAINING_ROWS, seed=1)))
    features = list(simulate.rows(_ROWS, seed=2))
    (folder / "features.tsv").write_text("".join(features))
    shutil.copy(Path(__file__).with_name("example.py"), folder)

    _print_and_run(folder, "python example.py training.tsv")
    _print_and_run(folder, "gpushard split features.tsv --group-by 5")
    _print_and_run(folder, "gpushard run --cpu 2 --python example.py:Caller")
    _print_and_run(folder, "gpushard merge -o calls.tsv")

    calls = (folder / "calls.tsv").read_text().splitlines()
    if [call.split("\t")[1] for call in calls] != [row.split("\t")[1] for row in features]:
        raise Error("The demo's calls do not match its features row for row.")
    correct = sum(
        (float(call.split("\t")[-1]) > 0.5) == row.endswith("1\n")
        for call, row in zip(calls, features, strict=True)
    )
    print(f"\n{len(calls):,} calls, in input order. Accuracy on the simulated data: ", end="")
    print(f"{correct / len(calls):.1%}.\nWith GPUs, replace --cpu 2 by --gpus 0,1.")


def _print_and_run(folder: Path, line: str) -> None:
    """Print a command line that starts with `python` or `gpushard`, and run it in `folder`."""
    print(f"\n$ {line}", flush=True)
    program, *arguments = shlex.split(line)
    if program == "python":
        command = [sys.executable, *arguments]
        stderr = subprocess.PIPE  # hides TensorFlow's start-up notices
    else:
        command = [sys.executable, "-m", program, *arguments]
        stderr = None
    finished = subprocess.run(
        command,
        cwd=folder,
        env={**os.environ, "CUDA_VISIBLE_DEVICES": ""},
        stderr=stderr,
        text=True,
    )
    if finished.returncode:
        raise Error(f"`{line}` failed.\n{finished.stderr or ''}".strip())
