"""The plan: which inputs, cut into which shards. Written once."""

from dataclasses import asdict, dataclass, replace
from typing import Any, TypeVar

from gpushard.base import ChangedError, InputError, UsageError, storage
from gpushard.formats.volumes.geometry import Grid
from gpushard.job import inputs, plan_details, versions
from gpushard.job.inputs import Input
from gpushard.job.json_fields import Json
from gpushard.job.paths import Job
from gpushard.job.plan_details import PlanDetails, SampleDetails, Shard, TileDetails

Details = TypeVar("Details", bound=PlanDetails)


@dataclass(frozen=True)
class Plan:
    unit: str
    inputs: tuple[Input, ...]
    options: dict[str, Any]  # the flags that `split` was given
    details: PlanDetails
    shards: tuple[Shard, ...]

    @property
    def kind(self) -> str:
        """The row of splitter/input_table.py that can read the shards."""
        return self.details.kind

    def details_as(self, expected: type[Details]) -> Details:
        """Return the details to a caller that knows the plan's kind."""
        assert isinstance(self.details, expected)
        return self.details

    def to_json(self) -> Json:
        return {
            "kind": self.kind,
            "unit": self.unit,
            "inputs": [asdict(entry) for entry in self.inputs],
            "options": self.options,
            "details": self.details.to_json(),
            "shards": self.shards,
        }

    @property
    def paths(self) -> list[str]:
        return [entry.path for entry in self.inputs]

    @property
    def grid(self) -> Grid | None:
        """How the input is cut into tiles, if it is."""
        return self.details.grid if isinstance(self.details, TileDetails) else None

    @property
    def has_samples(self) -> bool:
        return isinstance(self.details, SampleDetails)

    @property
    def is_tiled(self) -> bool:
        """Whether it has a grid, or its samples have."""
        if isinstance(self.details, SampleDetails):
            return self.details.tiled or "tile" in self.options
        return self.grid is not None

    def joined(self, span: range) -> "Plan":
        """This plan, but with the span's first shard reaching to the end of its last."""
        shards, parts = list(self.shards), self.shards[span.start : span.stop]
        assert parts[0].input == parts[-1].input
        weight = sum(part.weight for part in parts)
        shards[span.start] = parts[0]._replace(stop=parts[-1].stop, weight=weight)
        return replace(self, shards=tuple(shards))

    def place(self, index: int) -> str:
        """Where a shard lies, in the user's terms."""
        shard = self.shards[index]
        path = self.inputs[shard.input].path
        if grid := self.grid:
            return f"the tile {grid.box(index)} of {path}"
        unit = self.unit
        if isinstance(self.details, SampleDetails):
            unit = self.details.units[shard.input]
        return f"{unit} {shard.start:,} to {shard.stop:,} of {path}"


def save(job: Job, plan: Plan) -> bool:
    """Write the plan, unless the job has one."""
    body = plan.to_json()
    has_empty_shard = any(shard.is_empty for shard in plan.shards)
    version = versions.of_plan(plan.details, plan.options, has_empty_shard=has_empty_shard)
    if job.plan_dir != job.root:
        version = max(version, versions.PLAN_VERSIONS)
    return storage.create_json(
        job.plan, {"format": version, "checksum": storage.digest(body), **body}
    )


def raise_format(job: Job, version: int) -> None:
    """Mark the job, so that an older gpushard refuses what it would misread."""
    with open(job.plan, "rb") as file:
        if file.read(13) in [b'{"format": %d,' % older for older in range(version)]:
            storage.replace_json(job.plan, {**storage.read_json(job.plan), "format": version})


def replanned() -> ChangedError:
    return ChangedError(
        "Another run has planned this job afresh, so this one stops. If that run was cut short, "
        "repeat it."
    )


def load(job: Job) -> Plan:
    """The job's plan, with its inputs where they are today."""
    try:
        body = storage.read_json(job.plan)
        version = body.pop("format")
        if version > versions.NEWEST:
            raise UsageError(
                f"{job.plan} was written by a newer gpushard (format {version}; this one reads "
                f"up to {versions.NEWEST}). Upgrade gpushard to use this job."
            )
        if not body and storage.exists(job.next.plan):
            raise replanned()
        if body.pop("checksum") != storage.digest(body):
            raise ValueError("its checksum is wrong")
        if body["kind"] not in plan_details.BY_KIND:
            raise UsageError(
                f"{job.plan} is for {body['kind']!r} input, which needs a newer gpushard."
            )
        plan = Plan(
            unit=body["unit"],
            inputs=tuple(Input(**entry) for entry in body["inputs"]),
            options=body["options"],
            details=plan_details.BY_KIND[body["kind"]].from_json(body["details"]),
            shards=tuple(map(Shard._make, body["shards"])),
        )
    except (FileNotFoundError, NotADirectoryError):
        raise UsageError(
            f"There is no job in {job.root}. Make one with `gpushard split INPUT`, "
            "or name its folder with --job."
        ) from None
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise InputError(
            f"The plan {job.plan} is damaged ({error}). Restore it from a copy, "
            "or split again into a new folder with --job."
        ) from error
    return replace(plan, inputs=inputs.current(job, plan.inputs))
