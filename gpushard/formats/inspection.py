"""Test a file in a helper process, before this process opens the file with a fragile library.

On some damaged files, the HDF5 and TIFF libraries loop for ever, crash or use all memory, and no
exception handler can stop that. So a helper process with limits on time and memory reads the file's
structure first. The helper is started once, and serves requests until this process ends.

When this module is run as a program, it is the helper.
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

# The helper may use `_BASE_CPU_SECONDS` for a file, plus one second per `_BYTES_PER_CPU_SECOND`.
_BASE_CPU_SECONDS = 5
_BYTES_PER_CPU_SECOND = 2_000_000
# The helper may use `_BASE_MEMORY_BYTES` for a file, plus the size of the file.
_BASE_MEMORY_BYTES = 1 << 30
#: The reply that the helper sends after reading a file within the limits.
_OK_REPLY = b"fine\n"

_lock = threading.Lock()


def check(path: Path) -> None:
    """Raise InputError if a file makes its format's library crash or exceed the limits."""
    format = format_table.detect_file(path) if path.is_file() else None
    if format and format.structure_reader:
        format.require()
        stat = path.stat()
        with _lock:
            _check_in_helper(str(path.absolute()), stat.st_size, stat.st_ctime_ns)


@lru_cache(maxsize=64)
def _check_in_helper(path: str, size: int, _ctime_ns: int) -> None:
    """Have the helper read a file. `_ctime_ns` is a cache key, so a changed file is read again."""
    helper = _get_helper(os.getpid())
    assert helper.stdin and helper.stdout
    try:
        with suppress(BrokenPipeError):
            helper.stdin.write(json.dumps([path, size]).encode() + b"\n")
        reply = helper.stdout.readline()
    except BaseException:
        # After an interruption such as Ctrl-C, the next request would receive this request's reply.
        _stop_helper(helper)
        raise
    if reply != _OK_REPLY:
        exit_status = _stop_helper(helper)
        timed_out = exit_status == -signal.SIGXCPU
        problem = "takes too long" if timed_out else "crashes or runs out of memory"
        raise InputError(
            f"{path} cannot be read (the library for its format {problem}). It may be damaged."
        )


@lru_cache(maxsize=1)
def _get_helper(_owner_pid: int) -> "subprocess.Popen[bytes]":
    """Start the helper on first use. `_owner_pid` is a cache key, so a fork gets its own helper."""
    helper = subprocess.Popen(
        [sys.executable, "-P", "-m", __name__],
        bufsize=0,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "OPENBLAS_NUM_THREADS": "1"},
        # Ctrl-C must not reach the helper, which exits when its standard input is closed.
        start_new_session=True,
    )
    atexit.register(_stop_helper, helper)
    return helper


def _stop_helper(helper: "subprocess.Popen[bytes]") -> int:
    """Kill the helper, and return its exit status."""
    _get_helper.cache_clear()
    with helper:
        helper.kill()
    return helper.returncode


def _serve() -> None:
    """Run the helper: read the structure of each file that is named on standard input."""
    logging.disable()
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    for line in sys.stdin.buffer:
        name, size = json.loads(line)
        try:
            format = format_table.detect_file(Path(name))
            assert format and format.structure_reader
            # This call imports the library, which must not count against the limits.
            read_structure = format.structure_reader()
            _set_limits(size)
            read_structure(Path(name))
        except MemoryError:
            return
        except Exception:
            pass  # The caller will get the same exception when it opens the file, and report it.
        os.write(sys.stdout.fileno(), _OK_REPLY)


def _set_limits(file_size: int) -> None:
    """Limit the CPU time and memory that this process may use in addition to its use so far."""
    used_pages = int(Path("/proc/self/statm").read_text().split()[0])
    used_bytes = used_pages * resource.getpagesize()
    times = os.times()
    used_seconds = int(times.user + times.system)
    limits = {
        resource.RLIMIT_CPU: used_seconds + _BASE_CPU_SECONDS + file_size // _BYTES_PER_CPU_SECOND,
        resource.RLIMIT_AS: used_bytes + _BASE_MEMORY_BYTES + file_size,
    }
    for kind, limit in limits.items():
        _, hard_limit = resource.getrlimit(kind)
        is_unlimited = hard_limit < 0
        soft_limit = limit if is_unlimited else min(limit, hard_limit)
        resource.setrlimit(kind, (soft_limit, hard_limit))


if __name__ == "__main__":
    _serve()
