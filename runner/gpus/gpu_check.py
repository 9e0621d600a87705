"""Try a runtime on a device, in a process of its own with a worker's environment."""

import subprocess
import sys
import tempfile
from pathlib import Path

from gpushard.base import console
from gpushard.models.runtimes import faults
from gpushard.models.runtimes.runtime_table import Runtime
from gpushard.runner import causes
from gpushard.runner.gpus import visibility

_WORKER = "gpushard.models.runtimes.check"
_PATIENCE_SECONDS = 300  # for a card that it has no code for, a runtime first compiles some


def fault(runtime: Runtime, visible: str) -> str | None:
    """The cause and the remedy; None if the runtime works there."""
    with tempfile.TemporaryFile() as answer, tempfile.NamedTemporaryFile() as log:
        try:
            status = subprocess.run(
                [sys.executable, "-P", "-m", _WORKER, runtime.name, str(answer.fileno())],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=[answer.fileno()],
                env=visibility.variables(visible, cores=1),
                timeout=_PATIENCE_SECONDS,
            ).returncode
        except subprocess.TimeoutExpired:
            waited = console.duration(_PATIENCE_SECONDS)
            return f"{runtime.title} gave no answer in {waited}. nvidia-smi may say why."
        if status == 0:
            return None
        answer.seek(0)
        tail = causes.log_tail(Path(log.name))
        cause = answer.read().decode(errors="replace")
    last_words = f", after saying: {tail.splitlines()[-1]}" if tail else ""
    cause = cause or causes.describe_exit(runtime.title, status) + last_words
    return f"{cause.rstrip('.')}. {faults.remedy(f'{cause} {tail}')}".strip()
