"""Test a runtime on a device, in a separate process that has a worker's environment."""

import subprocess
import sys
import tempfile
from pathlib import Path

from gpushard.base import console
from gpushard.models.runtimes import faults
from gpushard.models.runtimes.runtime_table import Runtime
from gpushard.runner import causes
from gpushard.runner.gpus import visibility

_CHECK_MODULE = "gpushard.models.runtimes.check"
#: The limit is long because a runtime must first compile its kernels on a GPU of a new type.
_TIMEOUT_SECONDS = 300


def find_fault(runtime: Runtime, visible: str) -> str | None:
    """Return why the runtime fails on a device, with any remedy. Return None if the runtime works.

    `visible` is the value of CUDA_VISIBLE_DEVICES that selects the device.
    """
    with tempfile.TemporaryFile() as answer, tempfile.NamedTemporaryFile() as log:
        try:
            status = subprocess.run(
                [sys.executable, "-P", "-m", _CHECK_MODULE, runtime.name, str(answer.fileno())],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=[answer.fileno()],
                env=visibility.worker_environment(visible, cores=1),
                timeout=_TIMEOUT_SECONDS,
            ).returncode
        except subprocess.TimeoutExpired:
            waited = console.duration(_TIMEOUT_SECONDS)
            return (
                f"{runtime.title} gave no answer in {waited}. Run nvidia-smi to look for the cause."
            )
        if status == 0:
            return None
        answer.seek(0)
        tail = causes.log_tail(Path(log.name))
        cause = answer.read().decode(errors="replace")
    if not cause:
        # The process died before it could report an exception.
        cause = causes.describe_exit(runtime.title, status)
        if tail:
            cause += f", after saying: {tail.splitlines()[-1]}"
    remedy = faults.remedy(f"{cause} {tail}")
    return f"{cause.rstrip('.')}. {remedy}".strip()
