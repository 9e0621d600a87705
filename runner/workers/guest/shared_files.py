"""Pass large data between two processes through a file in memory, instead of through a pipe.

gpushard creates the file, and the guest inherits it under the same descriptor. A guest in a
container may not inherit the file. The data then travel within the message.
"""

from __future__ import annotations

import os
from contextlib import suppress
from typing import Sequence, Tuple, Union

#: How a message refers to data: by a shared file's descriptor and a size, or by the data itself.
Attachment = Union[Tuple[int, int], bytes]


def identity(descriptor: int) -> tuple[int, int]:
    """Return the device and the inode of an open file."""
    status = os.fstat(descriptor)
    return status.st_dev, status.st_ino


def are_inherited(identities: dict[int, tuple[int, int]]) -> bool:
    """Return whether this process has each of the files under the given descriptor."""
    try:
        return all(identity(descriptor) == known for descriptor, known in identities.items())
    except OSError:
        return False


def attach(parts: Sequence[bytes | memoryview], descriptor: int | None) -> Attachment:
    """Put the parts end to end into the shared file, if there is one, and return their attachment.

    The previous content of the file is overwritten, so the other process must have read it.
    """
    if descriptor is not None:
        # A limit on the size of files applies to a file in memory too.
        with suppress(OSError):
            with open(descriptor, "wb", closefd=False) as file:
                file.seek(0)
                file.writelines(parts)
            return descriptor, sum(map(len, parts))
    return b"".join(parts)


def read(attachment: Attachment) -> memoryview:
    """Return a private copy of the data of an attachment."""
    if isinstance(attachment, bytes):
        return memoryview(attachment)
    descriptor, size = attachment
    with open(descriptor, "rb", closefd=False) as file:
        file.seek(0)
        return memoryview(file.read(size))


def split(data: memoryview, sizes: Sequence[int]) -> list[memoryview]:
    """Cut data into consecutive parts of the given sizes, without copying."""
    parts = []
    start = 0
    for size in sizes:
        parts.append(data[start : start + size])
        start += size
    return parts
