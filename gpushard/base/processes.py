"""Who a process is, whether it is surely dead, and what descends from it (Linux's /proc)."""

import os
import re
import secrets
import socket
from collections import defaultdict
from functools import cache

import xxhash

#: Matches what `owner()` returns: host digest, process id and start time.
OWNER = r"[0-9a-f]{8}-\d+-\d+"
_STATE, _PARENT, _START = 0, 1, 19  # proc(5)'s fields, counted from the one after the name
_CPU_TIMES = slice(11, 15)  # its own, and those of the children that it has reaped


def owner() -> str:
    """A name for this process that no other has had, on any host."""
    return _owner(os.getpid())


def unique() -> str:
    """A fresh name that says which process made it."""
    return f"{owner()}-{secrets.token_hex(4)}"


def is_orphan(name: str) -> bool:
    """Whether the process that a file's name holds as its owner is surely dead.

    That cannot be known of one on another host or in another container.
    """
    if not (found := re.search(OWNER, name)):
        return False
    host, pid, start = found[0].split("-")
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
    """HOST:PORT, with a port that is unused just now."""
    with socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET) as probe:
        probe.bind((host, 0))
        return f"{f'[{host}]' if ':' in host else host}:{probe.getsockname()[1]}"


def cpu_seconds(pid: int) -> float:
    """What a process and all below it have used so far."""
    stats = filter(None, map(_stat, [pid, *descendants(pid)]))
    return sum(sum(map(int, fields[_CPU_TIMES])) for fields in stats) / os.sysconf("SC_CLK_TCK")


def descendants(pid: int | None = None) -> list[int]:
    """The living processes below one; by default, below this one."""
    children = defaultdict(list)
    for name in filter(str.isdigit, os.listdir("/proc")):
        if fields := _stat(int(name)):
            children[int(fields[_PARENT])].append(int(name))
    found = children.pop(pid or os.getpid(), [])
    for child in found:
        found.extend(children.pop(child, []))
    return found


@cache
def _owner(pid: int) -> str:
    fields = _stat(pid)
    return f"{_host()}-{pid}-{fields[_START] if fields else 0}"


@cache
def _host() -> str:
    # Containers can share a host name and still number their processes apart.
    place = f"{socket.gethostname()} {os.stat('/proc/self/ns/pid').st_ino}"
    return xxhash.xxh32_hexdigest(place.encode())


def _stat(pid: int) -> list[str] | None:
    try:
        with open(f"/proc/{pid}/stat", "rb") as file:
            return file.read().rpartition(b")")[2].decode().split()
    except OSError:
        return None
