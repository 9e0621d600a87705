"""Tell a model file that cannot be loaded from a host that cannot load any."""

import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from gpushard.base import reading, storage, storage_errors
from gpushard.formats import format_table
from gpushard.models.runtimes import NoGpuError, faults


@contextmanager
def loading(path: Path) -> Iterator[None]:
    """Turn whatever a runtime raises for a damaged model into a sentence."""
    other_cause = "made by a newer library"
    with storage_errors(path), reading(f"--model {path}", other_cause, unless=_is_fault_of_host):
        _verify_zip(path)
        yield


def _verify_zip(path: Path) -> None:
    """Compare the checksums of a model that is a zip file, as its runtime may not."""
    format = format_table.of_file(path) if path.is_file() else None
    if not format or format.magic != format_table.ZIP.magic:
        return
    with zipfile.ZipFile(path) as archive:
        for member in archive.infolist():
            if member.CRC:  # PyTorch can be told to write none
                with archive.open(member) as file:
                    while file.read(storage.CHUNK):
                        pass


def _is_fault_of_host(error: Exception) -> bool:
    """Whether the device or the installation is at fault, so that another worker may do better."""
    if isinstance(error, NoGpuError | ImportError):
        return True
    return faults.is_of_device(f"{type(error).__name__}: {error}")
