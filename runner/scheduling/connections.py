"""Observe the TCP connections of a training process, to learn whether it talks to its peers."""

import ipaddress
import os
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from gpushard.base import processes
from gpushard.runner.messages import Connected, Reply

# Looking is costly on a busy host, so the interval grows. Trainings that are long have lasting
# connections.
_FIRST_INTERVAL_SECONDS = 0.2
_INTERVAL_GROWTH = 1.1
_LONGEST_INTERVAL_SECONDS = 30.0
#: The states ESTABLISHED, and FIN_WAIT1 to CLOSE_WAIT, as the kernel's tables write them.
_CONNECTED_STATES = {"01", "04", "05", "06", "08"}


class _Socket(NamedTuple):
    local: str  # ADDRESS:PORT
    remote: str
    inode: str


def report(
    pid: int, ports: Sequence[int], ended: threading.Event, deliver: Callable[[Reply], None]
) -> None:
    """Deliver `Connected` for the connections of a process and its descendants, until it has ended.

    A closed connection stays in the kernel's table for a minute, but without its owner. So any
    connection that uses one of the `ports` is reported too, whoever owned it.
    """
    port_suffixes = tuple(f":{port}" for port in ports)
    interval = _FIRST_INTERVAL_SECONDS
    while True:
        has_ended = ended.wait(interval)
        inodes = set() if has_ended else set(_socket_inodes(pid))
        ends = [
            (socket.local, socket.remote)
            for socket in _connected_sockets()
            if socket.inode in inodes
            or socket.local.endswith(port_suffixes)
            or socket.remote.endswith(port_suffixes)
        ]
        if ends:
            deliver(Connected(ends))
        if has_ended:
            return
        interval = min(interval * _INTERVAL_GROWTH, _LONGEST_INTERVAL_SECONDS)


def _socket_inodes(pid: int) -> Iterator[str]:
    for process in processes.descendants(pid):
        with suppress(OSError):  # The process may end at any moment.
            for descriptor in os.scandir(f"/proc/{process}/fd"):
                with suppress(OSError):
                    target = os.readlink(descriptor.path)
                    if target.startswith("socket:["):
                        yield target.removeprefix("socket:[").removesuffix("]")


def _connected_sockets() -> Iterator[_Socket]:
    for table in (Path("/proc/net/tcp"), Path("/proc/net/tcp6")):
        if not table.exists():
            continue
        _, *lines = table.read_text().splitlines()
        for line in lines:
            _, local, remote, state, _, _, _, _, _, inode, *_ = line.split()
            if state in _CONNECTED_STATES:
                yield _Socket(_decode(local), _decode(remote), inode)


def _decode(end: str) -> str:
    """Convert one end of a connection to ADDRESS:PORT, so that it is equal in IPv4 and IPv6.

    The kernel writes an address as hexadecimal 32-bit words in the host's byte order.
    """
    digits, _, port = end.partition(":")
    words = [int(digits[start : start + 8], 16) for start in range(0, len(digits), 8)]
    address = ipaddress.ip_address(b"".join(word.to_bytes(4, sys.byteorder) for word in words))
    return f"{getattr(address, 'ipv4_mapped', None) or address}:{int(port, 16)}"
