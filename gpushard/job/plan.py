"""The plan: which inputs, cut into which shards. Written once."""

from dataclasses import asdict, dataclass, replace
from typing import Any, NamedTuple

from gpushard.base import ChangedError, InputError, UsageError, storage
from gpushard.formats.volumes.geometry import Grid
from gpushard.job import inputs
from gpushard.job.inputs import Input
from gpushard.job.paths import Job

#: The newest version of the job folder's format. A job has the lowest one that can express it.
FORMAT = 4
#: The `kind` of a plan for --each. Its shards are those of its samples, which have their own plans.
SAMPLES = "samples"
_FORMAT_1_KINDS = ("text", "arrays", "files", "tiles")
_FORMAT_2_KINDS = ("table", "packed")
_FORMAT_2_OPTIONS = ("keep_blank_lines",)
_FORMAT_4_OPTIONS = ("axes", "normalize", "pad")
_PLAIN_AXES = {"", "YX", "YXC", "ZYX", "ZYXC"}


class Shard(NamedTuple):
    """The half-open range `start` to `stop` of one input, in the plan's unit."""

    input: int
    start: int
    stop: int
    weight: int  # its share of the work, for progress and time-outs


@dataclass(frozen=True)
class Plan:
    kind: str  # a row of splitter/kinds.py, which can read the shards
    unit: str
    inputs: tuple[Input, ...]
    options: dict[str, Any]  # the flags that `split` was given
    details: dict[str, Any]  # what that kind's planner found out, in its own terms
    shards: tuple[Shard, ...]

    @property
    def paths(self) -> list[str]:
        return [entry.path for entry in self.inputs]

    @property
    def grid(self) -> Grid | None:
        """How the input is cut into tiles, if it is."""
        return Grid(**self.details["grid"]) if "grid" in self.details else None

    @property
    def has_samples(self) -> bool:
        return self.kind == SAMPLES

    @property
    def is_tiled(self) -> bool:
        """Whether it has a grid, or its samples have."""
        return bool(self.details.keys() & {"grid", "tiled"} or "tile" in self.options)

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
        unit = self.details["units"][shard.input] if self.has_samples else self.unit
        return f"{unit} {shard.start:,} to {shard.stop:,} of {path}"


def save(job: Job, plan: Plan) -> bool:
    """Write the plan, unless the job has one."""
    body = asdict(plan)
    version = 2 if plan.kind in _FORMAT_2_KINDS or plan.options.keys() & _FORMAT_2_OPTIONS else 1
    if job.home != job.root or plan.kind not in (*_FORMAT_1_KINDS, *_FORMAT_2_KINDS):
        version = 4
    if plan.options.keys() & _FORMAT_4_OPTIONS or set(plan.details.get("axes", ())) - _PLAIN_AXES:
        version = 4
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
        if version > FORMAT:
            raise UsageError(
                f"{job.plan} was written by a newer gpushard (format {version}; this one reads "
                f"up to {FORMAT}). Upgrade gpushard to use this job."
            )
        if not body and storage.exists(job.next.plan):
            raise replanned()
        if body.pop("checksum") != storage.digest(body):
            raise ValueError("its checksum is wrong")
        body["inputs"] = tuple(Input(**entry) for entry in body["inputs"])
        body["shards"] = tuple(map(Shard._make, body["shards"]))
        plan = Plan(**body)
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
