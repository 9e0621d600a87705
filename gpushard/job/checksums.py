"""Checksums of whole inputs, so that --rerun-changed can ignore a file that was only touched."""

from pathlib import Path

from gpushard.base import storage
from gpushard.job import inputs
from gpushard.job.inputs import Input
from gpushard.job.paths import Job
from gpushard.job.plan import Plan


def save_if_missing(job: Job, plan: Plan) -> None:
    """Save the checksum of each input, or None for an input that is too large to hash.

    Do nothing if the checksums are already saved, or if any input is not a local file.
    """
    are_local_files = all(entry.kind == "file" and not entry.url for entry in plan.inputs)
    if storage.exists(job.checksums) or not are_local_files:
        return
    checksums = [
        _checksum(entry) if entry.size <= inputs.MAX_HASHED_BYTES else None for entry in plan.inputs
    ]
    inputs.verify(job, plan.inputs)  # An input may have changed while it was being hashed.
    storage.create_json(job.checksums, checksums)


def accept_touched(job: Job, plan: Plan) -> bool:
    """Accept the inputs' new modification times, if their content is certainly unchanged.

    Return whether the times were accepted.
    """
    try:
        checksums = storage.read_json(job.checksums)
        current = [inputs.fingerprint(job, Path(entry.path)) for entry in plan.inputs]
        for old, new, checksum in zip(plan.inputs, current, checksums, strict=True):
            if old.size != new.size or old.sample != new.sample:
                return False
            is_touched = old.mtime_ns != new.mtime_ns
            if is_touched and (not checksum or _checksum(new) != checksum):
                return False
        storage.replace_json(job.accepted_inputs, [entry.to_json() for entry in current])
    except (FileNotFoundError, ValueError):
        # An input is missing, or the file of checksums is missing, damaged or of another length.
        return False
    return True


def _checksum(entry: Input) -> str:
    _, checksum = storage.measure(Path(entry.path))
    return checksum
