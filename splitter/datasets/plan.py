"""Give each sample a plan of its own, and list all of their shards in the job's."""

import math
import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace

from gpushard.base import InputError, UsageError, console, storage
from gpushard.job import Input, Job, Plan, Shard, datasets, plan as plans
from gpushard.job.plan_details import SampleDetails
from gpushard.splitter import planning, replanning
from gpushard.splitter.datasets import finding
from gpushard.splitter.datasets.finding import Found
from gpushard.splitter.input_names import Named
from gpushard.splitter.options import SplitOptions, within_limit
from gpushard.splitter.replanning import Rerun

_SHARDS_A_SAMPLE = 8  # on average, so that the largest samples do not leave GPUs idle at the end
_MOST_SHARED = 400
_SLOW_BYTES = 1e8
_NOTES_SHOWN = 20


@dataclass(frozen=True)
class _Planned:
    """What the job's plan needs of a sample's."""

    plan_version: int
    unit: str
    size: int
    shards: tuple[Shard, ...]

    @classmethod
    def of(cls, job: Job, plan: Plan) -> "_Planned":
        return cls(
            job.plan_version, plan.unit, sum(entry.size for entry in plan.inputs), plan.shards
        )


@dataclass
class _Notes:
    """What the planners said. Of the samples that get the same words, only the first is quoted."""

    first: dict[str, str] = field(default_factory=dict)
    counts: Counter[str] = field(default_factory=Counter)

    def add(self, sample: Found, messages: Sequence[str]) -> None:
        for message in dict.fromkeys(messages):
            pattern = re.sub(r"\d[\d,.]*", "0", message.replace(str(sample.inputs[0]), ""))
            self.first.setdefault(pattern, f"{sample.name}: {message}")
            self.counts[pattern] += 1

    def show(self) -> None:
        for pattern, message in list(self.first.items())[:_NOTES_SHOWN]:
            others = self.counts[pattern] - 1
            console.info(message + f" Much the same holds for {others:,} more." * bool(others))


def plan_all(job: Job, names: list[Named], options: SplitOptions, rerun: Rerun) -> Plan:
    """A sample keeps the plan that it has, if that holds. One that cannot be split is listed."""
    options.check_tile_flags()
    found = finding.find(job, names, options)
    planned: dict[str, _Planned] = {}
    refused: dict[str, str] = {}
    for sample in found:
        own = Job(job.root, 0, sample.name).latest()
        with _refusing(sample, refused):
            if plan := replanning.still_holding(own, sample.inputs, _own(options, sample), rerun):
                planned[sample.name] = _Planned.of(own, plan)
    due = [sample for sample in found if sample.name not in planned and sample.name not in refused]
    if planned:
        console.info(f"Unchanged: {len(planned):,} of {console.count(len(found), 'sample')}.")
    planned |= _plan_afresh(job, due, options, rerun, refused)
    if not planned:
        raise InputError(f"No sample can be split. {next(iter(refused.values()))}")
    return _listing(job, names, found, planned, refused, options)


def verify(job: Job, plan: Plan, names: list[Named] | None, *, accept: bool) -> None:
    """Refuse samples that have changed. `names` says where the inputs are now."""
    options = SplitOptions().over(plan.options)
    moved = {one.name: one for one in finding.find(job, names, options)} if names else {}
    for sample in datasets.of(job, plan):
        if storage.exists(sample.job.next.plan):
            raise plans.replanned()
        if found := moved.get(sample.name):
            planning.confirm(sample.job, found.inputs, _own(options, found), True, accept)
        else:
            planning.verified(sample.job, plans.load(sample.job), None, accept)


def _plan_afresh(
    job: Job, due: list[Found], options: SplitOptions, rerun: Rerun, refused: dict[str, str]
) -> dict[str, _Planned]:
    """The samples share the shards by their sizes, so that all shards are about as large."""
    sizes = [sum(map(_size, sample.inputs)) for sample in due]
    shared = max(
        SplitOptions().shard_count(sum(sizes)), min(_MOST_SHARED, _SHARDS_A_SAMPLE * len(due))
    )
    planned, notes, total = {}, _Notes(), sum(sizes) or 1
    for sample, size in zip(due, sizes, strict=True):
        if options.paired:
            console.info(f"Pair {sample.name}: {' and '.join(map(str, sample.inputs))}")
        elif size > _SLOW_BYTES:
            console.info(f"Splitting {sample.inputs[0]}.")
        share = options.usual_shards or max(1, math.ceil(shared * size / total))
        how, own = _own(options, sample), Job(job.root, 0, sample.name).latest()
        with _refusing(sample, refused), console.captured() as messages:
            made = replanning.afresh(own, sample.inputs, replace(how, usual_shards=share), rerun)
            planned[sample.name] = _Planned.of(*made)
            notes.add(sample, messages)
    notes.show()
    return planned


def _own(options: SplitOptions, sample: Found) -> SplitOptions:
    own = replace(options, each=False, glob=finding.inner_globs(options), exclude=())
    return planning.with_inner(own, sample.inputs)


def _size(named: Named) -> int:
    total = 0
    for file in storage.files_under(named.path):
        with suppress(OSError):
            total += file.stat().st_size
    return total


@contextmanager
def _refusing(sample: Found, refused: dict[str, str]) -> Iterator[None]:
    """Note a fault of the sample's own, and go on."""
    try:
        yield
    except UsageError as error:
        refused[sample.name] = str(error)
    except OSError as error:
        if not any(str(error.filename).startswith(str(named)) for named in sample.inputs):
            raise
        refused[sample.name] = f"{error.filename}: {error.strerror}."


def _listing(
    job: Job,
    names: list[Named],
    found: list[Found],
    planned: dict[str, _Planned],
    refused: dict[str, str],
    options: SplitOptions,
) -> Plan:
    """Its inputs only say where things are. Each sample's own plan has the fingerprints."""

    def entry(named: Named, size: int) -> Input:
        return Input(str(named), os.path.relpath(named.path, job.root), size, 0, "", named.kind)

    entries, numbers = [entry(named, 0) for named in names], {n: at for at, n in enumerate(names)}
    units, shards, listed = dict[int, str](), list[Shard](), []
    for sample in (sample for sample in found if sample.name in planned):
        own, number = planned[sample.name], numbers.get(sample.inputs[0], len(entries))
        entries[number : number + 1] = [entry(sample.inputs[0], own.size)]
        shards += [shard._replace(input=number) for shard in own.shards]
        units[number] = own.unit
        listed.append((sample.name, own.plan_version))
    within_limit(len(shards))
    details = SampleDetails(
        named=len(names),
        samples=listed,
        units=[units.get(number, "") for number in range(len(entries))],
        refused=[(sample.name, refused[sample.name]) for sample in found if sample.name in refused],
        tiled=options.is_tiled,
        allow_empty=options.allow_empty,
    )
    return Plan("shards", tuple(entries), options.given(), details, tuple(shards))
