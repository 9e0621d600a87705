"""What the benchmarks share: running a command under measurement, and reporting a ratio."""

import os
import subprocess
import sys
import tempfile
import time
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

HERE = Path(__file__).resolve().parent
# The benchmarks use the tests' generators and drivers, in the package `support`.
sys.path.append(str(HERE.parent / "tests"))
from support.places import GPUSHARD, MAKE_CHECKPOINT, PUBLIC  # noqa: E402, F401

FLOP_A_ROW = 199e6  # of deepsignal's network, once it is folded
_missed = []


@dataclass(frozen=True)
class Cost:
    seconds: float
    peak_mb: float  # of the largest single process


def measure(*words: object, cwd: Path | None = None, env: dict[str, str] | None = None) -> Cost:
    """GNU time reports the memory, because a child of this process would inherit its peak."""
    with tempfile.NamedTemporaryFile("r") as peak, tempfile.TemporaryFile("w+") as log:
        began = time.perf_counter()
        status = subprocess.call(
            ["time", "--format=%M", f"--output={peak.name}", *map(str, words)],
            cwd=cwd,
            env={**os.environ, **(env or {})},
            stdout=log,
            stderr=log,
        )
        seconds = time.perf_counter() - began
        if status:
            log.seek(0)
            sys.exit(f"{words} failed:\n{log.read()[-3000:]}")
        return Cost(seconds, int(peak.read()) * 1024 / 1e6)


def gpushard(*words: object, cwd: Path, env: dict[str, str] | None = None) -> Cost:
    return measure(*GPUSHARD, *words, cwd=cwd, env=env)


def report(what: str, value: float, *, least: float | None = None, most: float | None = None):
    met = (least is None or value >= least) and (most is None or value <= most)
    target = f"at least {least}" if most is None else f"at most {most}"
    print(f"{what}: {value:.3g} (target {target}: {'met' if met else 'MISSED'})", flush=True)
    if not met:
        _missed.append(what)


def confirm(what: str, holds: object, *, quietly: bool = False):
    if not (holds and quietly):
        print(f"{what}: {'yes' if holds else 'NO'}", flush=True)
    if not holds:
        _missed.append(what)


@contextmanager
def workspace() -> Iterator[Path]:
    """A temporary folder. On leaving it, exit 1 if a target was missed."""
    print(f"{Path(sys.argv[0]).name}, on {len(os.sched_getaffinity(0))} CPU cores", flush=True)
    with tempfile.TemporaryDirectory(prefix="gpushard-bench-") as folder:
        yield Path(folder)
    if _missed:
        sys.exit(1)


def deepsignal_peer() -> Path:
    """The bin folder of deepsignal 0.2.0, which is installed on first use."""
    folder = Path(os.environ.get("DEEPSIGNAL_HOME", HERE.parent / "build" / "deepsignal"))
    subprocess.run([HERE / "install-deepsignal", folder], check=True)
    return folder / "bin"


def seeded_variables():
    """The variables of deepsignal's network, with seeded values."""
    from support import make_checkpoint

    return dict(make_checkpoint.variables(360, cnn=True, rnn=True, base=True))


def seeded_model(path: Path) -> None:
    """Save those variables as a folded model."""
    from gpushard.models.deepsignal import folded, weights

    variables = seeded_variables()
    variant = weights.detect_variant({name: value.shape for name, value in variables.items()})
    folded.save(weights.fold("seeded", variables.__getitem__, variant), path)


def basic_pitch(folder: Path) -> Path:
    """Unpack basic-pitch's wheel (Spotify, Apache-2.0), and give the folder of its models."""
    measure(sys.executable, "-m", "pip", "download", "--no-deps", "basic-pitch==0.4.0", cwd=folder)
    with zipfile.ZipFile(next(folder.glob("*.whl"))) as wheel:
        wheel.extractall(folder)
    return folder / "basic_pitch/saved_models/icassp_2022"


def tones(count: int):
    """Inputs for that model: a tone with noise in each row."""
    import numpy as np

    rows = np.sin(np.outer(np.linspace(0.03, 0.3, count), np.arange(43844))).astype("f4")
    return rows + np.random.default_rng(0).normal(0, 0.05, rows.shape).astype("f4")
