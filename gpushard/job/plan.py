"""The plan, which lists a job's inputs and the shards that they are cut into.

A plan is written once. After that, only its format version ever changes.
"""

import glob
from dataclasses import dataclass, replace
from typing import TypeVar

from gpushard.base import ChangedError, InputError, UsageError, storage
from gpushard.base.json_types import JsonObject
from gpushard.formats.volumes.geometry import Grid
from gpushard.job import inputs, plan_details, versions
from gpushard.job.inputs import Input
from gpushard.job.paths import Job
from gpushard.job.plan_details import PlanDetails, SampleDetails, Shard, TileDetails

Details = TypeVar("Details", bound=PlanDetails)

#: How a plan file begins, for a format version of one digit.
_FILE_START = b'{"format": %d,'


@dataclass(frozen=True)
class Plan:
    """A job's inputs and shards."""

    unit: str  # What a shard's `start` and `stop` count, such as bytes or rows.
    inputs: tuple[Input, ...]
    options: JsonObject  # The flags that `split` was given.
    details: PlanDetails
    shards: tuple[Shard, ...]

    @property
    def kind(self) -> str:
        """The input kind, which selects the row of splitter/input_table.py that reads shards."""
        return self.details.kind

    def details_as(self, expected: type[Details]) -> Details:
        """Return the details as the given type, for a caller that knows the plan's kind."""
        assert isinstance(self.details, expected)
        return self.details

    def to_json(self) -> JsonObject:
        """Return the plan as a JSON object, without the format version and the checksum."""
        return {
            "kind": self.kind,
            "unit": self.unit,
            "inputs": [entry.to_json() for entry in self.inputs],
            "options": self.options,
            "details": self.details.to_json(),
            "shards": self.shards,
        }

    @property
    def paths(self) -> list[str]:
        """The path or URL of each input, as the user knows it."""
        return [entry.name for entry in self.inputs]

    @property
    def grid(self) -> Grid | None:
        """The grid that cuts the input into tiles, or None for other kinds of input."""
        return self.details.grid if isinstance(self.details, TileDetails) else None

    @property
    def has_samples(self) -> bool:
        """Whether this is the plan of a job with --each."""
        return isinstance(self.details, SampleDetails)

    @property
    def is_tiled(self) -> bool:
        """Whether the input, or the samples, are cut into tiles."""
        if isinstance(self.details, SampleDetails):
            return self.details.tiled or "tile" in self.options
        return self.grid is not None

    def joined(self, span: range) -> "Plan":
        """Return a copy of the plan in which the span's first shard covers the whole span."""
        parts = self.shards[span.start : span.stop]
        assert parts[0].input == parts[-1].input
        weight = sum(part.weight for part in parts)
        shards = list(self.shards)
        shards[span.start] = parts[0]._replace(stop=parts[-1].stop, weight=weight)
        return replace(self, shards=tuple(shards))

    def place(self, index: int) -> str:
        """Describe where a shard lies in the input, as in "bytes 630 to 720 of reads.tsv"."""
        shard = self.shards[index]
        path = self.inputs[shard.input].name
        if grid := self.grid:
            return f"the tile {grid.box(index)} of {path}"
        unit = self.unit
        if isinstance(self.details, SampleDetails):
            unit = self.details.units[shard.input]
        return f"{unit} {shard.start:,} to {shard.stop:,} of {path}"


def save(job: Job, plan: Plan) -> bool:
    """Write the plan and return True. Return False if the job already has a plan."""
    body = plan.to_json()
    has_empty_shard = any(shard.is_empty for shard in plan.shards)
    version = versions.needed_by_plan(plan.details, plan.options, has_empty_shard=has_empty_shard)
    if any(entry.url for entry in plan.inputs):
        version = max(version, versions.REMOTE_INPUTS)
    if job.plan_dir != job.root:
        version = max(version, versions.PLAN_VERSIONS)
    return storage.create_json(
        job.plan, {"format": version, "checksum": storage.digest(body), **body}
    )


def upgrade_format(job: Job, version: int) -> None:
    """Increase the job's format to at least `version`.

    An older gpushard then rejects the job instead of misreading it.
    """
    older_starts = [_FILE_START % older for older in range(version)]
    with open(job.plan, "rb") as file:
        if file.read(len(_FILE_START % version)) in older_starts:
            storage.replace_json(job.plan, {**storage.read_json(job.plan), "format": version})


def replanned_error() -> ChangedError:
    """Return the error that stops a run whose plan has been superseded."""
    return ChangedError(
        "Another run has made a new plan for this job, so this run has stopped. If the other run "
        "was interrupted, repeat its command."
    )


def load(job: Job) -> Plan:
    """Read and verify the job's plan, and update the inputs' paths if they have been moved."""
    try:
        plan = _read(job)
    except (FileNotFoundError, NotADirectoryError):
        limited = sorted(glob.glob(f"{glob.escape(str(job.root))}-first-*"))
        hint = f" --limit has made {limited[0]}." if limited else ""
        raise UsageError(
            f"There is no job in {job.root}. Create a job with `gpushard split INPUT`, or name the "
            f"job's folder with --job.{hint}"
        ) from None
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise InputError(
            f"The plan {job.plan} is damaged ({error}). Restore it from a copy, "
            "or split again into a new folder with --job."
        ) from error
    return replace(plan, inputs=inputs.current_inputs(job, plan.inputs))


def _read(job: Job) -> Plan:
    """Parse the plan file, after checking its format version, checksum and kind."""
    body = storage.read_json(job.plan)
    version = body.pop("format")
    if version > versions.NEWEST:
        raise UsageError(
            f"{job.plan} was written by a newer gpushard (it has format {version}, and this "
            f"release reads formats up to {versions.NEWEST}). Upgrade gpushard to use this job."
        )
    is_stub = not body
    if is_stub and storage.exists(job.next.plan):
        raise replanned_error()
    checksum = body.pop("checksum")
    if checksum != storage.digest(body):
        raise ValueError("its checksum is wrong")
    if body["kind"] not in plan_details.BY_KIND:
        raise UsageError(f"{job.plan} is for {body['kind']!r} input, which needs a newer gpushard.")
    return Plan(
        unit=body["unit"],
        inputs=tuple(Input(**entry) for entry in body["inputs"]),
        options=body["options"],
        details=plan_details.BY_KIND[body["kind"]].from_json(body["details"]),
        shards=tuple(map(Shard._make, body["shards"])),
    )
