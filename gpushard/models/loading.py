"""Report a damaged model file clearly, without blaming the file for a fault of the host."""

import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from gpushard.base import reading, storage, storage_errors
from gpushard.formats import format_table
from gpushard.models.runtimes import NoGpuError, faults


@contextmanager
def loading(path: Path) -> Iterator[None]:
    """Turn whatever a runtime raises for a damaged model into an error with a clear message."""
    other_cause = "made by a newer library"
    with storage_errors(path), reading(f"--model {path}", other_cause, unless=_is_fault_of_host):
        _verify_zip(path)
        yield


def _verify_zip(path: Path) -> None:
    """If the model is a zip file, verify its checksums, because its runtime may not do so."""
    file_format = format_table.detect_file(path) if path.is_file() else None
    if not file_format or file_format.magic != format_table.ZIP.magic:
        return
    with zipfile.ZipFile(path) as archive:
        for member in archive.infolist():
            if not member.CRC:  # PyTorch can be told to write no checksums.
                continue
            # zipfile compares the checksum when a member has been read to its end.
            with archive.open(member) as file:
                while file.read(storage.CHUNK):
                    pass


def _is_fault_of_host(error: Exception) -> bool:
    """Return whether the device or the installation is at fault, so another worker may succeed."""
    if isinstance(error, NoGpuError | ImportError):
        return True
    return faults.is_device_error(faults.error_text(error))
