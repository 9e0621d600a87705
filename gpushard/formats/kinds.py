"""Tell a file's format from its first bytes."""

import json
import os
from contextlib import suppress
from pathlib import Path

_HDF5 = b"\x89HDF\r\n\x1a\n"
_MAGIC = {
    _HDF5: "hdf5",
    b"\x93NUMPY": "npy",
    b"\x1f\x8b": "gzip",
    **dict.fromkeys((b"II*\0", b"MM\0*", b"II+\0", b"MM\0+"), "tiff"),
    b"PK\x03\x04": "zip",
    b"\xfd7zXZ\0": "xz",
    b"\x28\xb5\x2f\xfd": "zstd",
    **{b"BZh%d1AY&SY" % level: "bzip2" for level in range(1, 10)},
}


def of_bytes(head: bytes) -> str | None:
    return next((name for magic, name in _MAGIC.items() if head.startswith(magic)), None)


def of_file(path: Path) -> str | None:
    with open(path, "rb", buffering=0) as file:
        head = file.read(1024)
        if found := of_bytes(head):
            return found
        if head[208:211] == b"MAP" and b"\0" in head[:16]:
            return "mrc"
        # HDF5 may follow a user block, as in MATLAB's files.
        later = (os.pread(file.fileno(), len(_HDF5), 512 << n) for n in range(8))
        return "hdf5" if _HDF5 in later else None


def of_folder(path: Path) -> str | None:
    """Whether a folder is one Zarr or N5 array."""
    if (path / ".zarray").is_file():
        return "zarr"
    for name, key, format in (
        ("zarr.json", "shape", "zarr"),
        ("attributes.json", "dataType", "n5"),
    ):
        with suppress(OSError, ValueError, TypeError):
            if key in json.loads((path / name).read_bytes()):
                return format
    return None
