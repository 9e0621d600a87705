"""Try a file in a helper process, before this one trusts a library with it.

On some damaged files, the libraries for HDF5 and TIFF loop for ever, crash, or take all memory,
and no exception handler can stop that. The helper has limits on its time and memory. It is started
once, and serves until this process ends. As a program, this module is that helper.
"""

import atexit
import json
import logging
import os
import resource
import signal
import subprocess
import sys
import threading
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

from gpushard.base import InputError
from gpushard.formats import format_table

_CPU_SECONDS = 5  # for any file, and one more for each `_BYTES_A_SECOND` of it
_BYTES_A_SECOND = 2_000_000
_MEMORY_BYTES = 1 << 30  # for any file, and as much again as its size
_FINE = b"fine\n"

_lock = threading.Lock()


def check(path: Path) -> None:
    """Refuse a file that its library cannot look through within the limits."""
    format = format_table.of_file(path) if path.is_file() else None
    if format and format.look_through:
        format.require()
        status = path.stat()
        with _lock:
            _check(str(path.absolute()), status.st_size, status.st_ctime_ns)


@lru_cache(maxsize=64)
def _check(path: str, size: int, _changed_at: int) -> None:
    helper = _helper(os.getpid())
    assert helper.stdin and helper.stdout
    try:
        with suppress(BrokenPipeError):
            helper.stdin.write(json.dumps([path, size]).encode() + b"\n")
        is_fine = helper.stdout.readline() == _FINE
    except BaseException:  # such as Ctrl-C, after which its answers would be out of step
        _stop(helper)
        raise
    if not is_fine:
        status = _stop(helper)
        what = "takes too long" if status == -signal.SIGXCPU else "crashes or runs out of memory"
        raise InputError(f"{path} cannot be read (its library {what}). It may be damaged.")


@lru_cache(maxsize=1)
def _helper(_owner_pid: int) -> "subprocess.Popen[bytes]":
    """A forked process gets a helper of its own."""
    helper = subprocess.Popen(
        [sys.executable, "-P", "-m", __name__],
        bufsize=0,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "OPENBLAS_NUM_THREADS": "1"},
        start_new_session=True,  # out of reach of Ctrl-C. It ends when its input is closed.
    )
    atexit.register(_stop, helper)
    return helper


def _stop(helper: "subprocess.Popen[bytes]") -> int:
    _helper.cache_clear()
    with helper:
        helper.kill()
    return helper.returncode


def _serve() -> None:
    logging.disable()
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    for line in sys.stdin.buffer:
        name, size = json.loads(line)
        try:
            format = format_table.of_file(Path(name))
            assert format and format.look_through
            look_through = format.look_through()  # which imports the library
            _set_limits(size)
            look_through(Path(name))
        except MemoryError:
            return
        except Exception:
            pass  # the caller will meet the same exception, and put it into words
        os.write(sys.stdout.fileno(), _FINE)


def _set_limits(size: int) -> None:
    used_pages = int(Path("/proc/self/statm").read_text().split()[0])
    limits = {
        resource.RLIMIT_CPU: int(sum(os.times()[:2])) + _CPU_SECONDS + size // _BYTES_A_SECOND,
        resource.RLIMIT_AS: used_pages * resource.getpagesize() + _MEMORY_BYTES + size,
    }
    for kind, limit in limits.items():
        _, hard = resource.getrlimit(kind)
        resource.setrlimit(kind, (limit if hard < 0 else min(limit, hard), hard))


if __name__ == "__main__":
    _serve()
