"""Identify processes, tell whether they are dead, and find their descendants, using /proc."""

import os
import re
import secrets
import socket
from collections import defaultdict
from functools import cache

import xxhash

#: Matches what `owner()` returns: host digest, process id and start time.
OWNER = r"[0-9a-f]{8}-\d+-\d+"
# Fields of /proc/PID/stat, counted from the field after the command's name. See proc(5).
_STATE = 0
_PARENT = 1
_CPU_TIMES = slice(11, 15)  # user and system time, of the process and of its reaped children
_START = 19


def owner() -> str:
    """Return a name for this process that no other process has had, on any host."""
    return _owner(os.getpid())


def unique() -> str:
    """Return a new, unique name that includes this process's `owner` name."""
    return f"{owner()}-{secrets.token_hex(4)}"


def is_orphan(name: str) -> bool:
    """Return whether a file name includes the `owner` name of a process that is certainly dead.

    Return False for a process on another host or in another container, whose state is unknown.
    """
    if not (match := re.search(OWNER, name)):
        return False
    host, pid, start = match[0].split("-")
    if host != _host():
        return False
    fields = _stat(int(pid))
    if fields is not None:
        return fields[_STATE] == "Z" or fields[_START] != start
    try:
        os.kill(int(pid), 0)  # /proc may hide other users' processes
    except OSError as error:
        return isinstance(error, ProcessLookupError)
    return False


def free_address(host: str = "127.0.0.1") -> str:
    """Return HOST:PORT with a port that is unused at this moment."""
    is_ipv6 = ":" in host
    with socket.socket(socket.AF_INET6 if is_ipv6 else socket.AF_INET) as probe:
        probe.bind((host, 0))
        port = probe.getsockname()[1]
    if is_ipv6:
        return f"[{host}]:{port}"
    return f"{host}:{port}"


def cpu_seconds(pid: int) -> float:
    """Return the CPU time that a process and its descendants have used so far."""
    ticks = 0
    for process in [pid, *descendants(pid)]:
        if fields := _stat(process):
            ticks += sum(map(int, fields[_CPU_TIMES]))
    return ticks / os.sysconf("SC_CLK_TCK")


def descendants(pid: int | None = None) -> list[int]:
    """Return the IDs of the descendants of a process, by default of this process."""
    children = defaultdict(list)
    for name in filter(str.isdigit, os.listdir("/proc")):
        if fields := _stat(int(name)):
            children[int(fields[_PARENT])].append(int(name))
    pids = children.pop(pid or os.getpid(), [])
    for child in pids:  # the list grows during the loop, so this reaches every generation
        pids.extend(children.pop(child, []))
    return pids


@cache
def _owner(pid: int) -> str:
    fields = _stat(pid)
    return f"{_host()}-{pid}-{fields[_START] if fields else 0}"


@cache
def _host() -> str:
    # Containers can share a host name and still have separate process IDs.
    place = f"{socket.gethostname()} {os.stat('/proc/self/ns/pid').st_ino}"
    return xxhash.xxh32_hexdigest(place.encode())


def _stat(pid: int) -> list[str] | None:
    """Return the fields of /proc/PID/stat after the name, or None if there is no such process."""
    try:
        with open(f"/proc/{pid}/stat", "rb") as file:
            return file.read().rpartition(b")")[2].decode().split()
    except OSError:
        return None
