"""The checksums of whole inputs, by which --rerun-changed tells a touch from an edit."""

from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

from gpushard.base import storage
from gpushard.job import inputs
from gpushard.job.paths import Job
from gpushard.job.plan import Plan


def remember(job: Job, plan: Plan) -> None:
    if storage.exists(job.checksums) or any(entry.kind != "file" for entry in plan.inputs):
        return
    found = [
        storage.measure(Path(entry.path))[1] if entry.size <= inputs.HASHED_WHOLE else None
        for entry in plan.inputs
    ]
    inputs.verify(job, plan.inputs)
    storage.create_json(job.checksums, found)


def accept_touched(job: Job, plan: Plan) -> bool:
    """Adopt the inputs' new times, if their content is surely the same."""
    with suppress(FileNotFoundError, ValueError):
        known = storage.read_json(job.checksums)
        now = [inputs.fingerprint(job, Path(entry.path)) for entry in plan.inputs]
        for old, new, checksum in zip(plan.inputs, now, known, strict=True):
            if (old.size, old.sample) != (new.size, new.sample):
                return False
            is_touched = old.mtime_ns != new.mtime_ns
            if is_touched and not (checksum and storage.measure(Path(new.path))[1] == checksum):
                return False
        storage.replace_json(job.accepted_inputs, [asdict(entry) for entry in now])
        return True
    return False
