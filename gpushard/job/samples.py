"""The samples of --each. Each is a job of its own, but for its worker.

The scheduler sees them as one job, whose shards are numbered through all of the samples.
"""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from pathlib import Path

from gpushard.base import storage
from gpushard.job.paths import Job
from gpushard.job.plan import Plan
from gpushard.job.plan_details import SampleDetails
from gpushard.job.results import Listing, Receipt, ResultFolder


@dataclass(frozen=True)
class Sample:
    job: Job
    shards: range  # their numbers in the whole job

    @property
    def name(self) -> str:
        return self.job.sample


def of(job: Job, plan: Plan) -> list[Sample]:
    found, first = [], 0
    groups = groupby(plan.shards, lambda shard: shard.input)
    for (name, edition), (_, shards) in zip(
        plan.details_as(SampleDetails).samples, groups, strict=True
    ):
        found.append(Sample(Job(job.root, edition, name), range(first, first + len([*shards]))))
        first = found[-1].shards.stop
    return found


def refused(plan: Plan) -> dict[str, str]:
    """The samples that could not be split, and why. They have no shards."""
    return dict(plan.details.refused) if isinstance(plan.details, SampleDetails) else {}


def holding(samples: Sequence[Sample], shard: int) -> Sample:
    return samples[bisect_right(samples, shard, key=lambda sample: sample.shards.start) - 1]


def shifted(span: range, by: int) -> range:
    return range(span.start + by, span.stop + by)


@dataclass(frozen=True)
class SampleResults:
    """The samples' result folders, read as one."""

    job: Job
    number: int
    samples: Sequence[Sample]

    @property
    def first_ticket(self) -> Path:
        return self.samples[0].job.skip_ticket(self.number, 0)

    def folders(self) -> Iterator[ResultFolder]:
        return (ResultFolder(sample.job, self.number) for sample in self.samples)

    def receipts(self, listing: Listing | None = None) -> list[Receipt]:
        found = []
        for span, number in (listing or self.list()).cover.items():
            folder, own = self._find(span)
            if receipt := folder.read(own, number):
                found.append(replace(receipt, shard=span.start))
        return found

    def list(self) -> Listing:
        whole = Listing()
        for sample, folder in zip(self.samples, self.folders(), strict=True):
            own, first = folder.list(), sample.shards.start
            whole.cover |= {shifted(span, first): number for span, number in own.cover.items()}
            whole.done |= {first + shard for shard in own.done}
            whole.stranded |= {first + shard for shard in own.stranded}
            whole.damaged |= {first + shard for shard in own.damaged}
            whole.cleaned = whole.cleaned or own.cleaned
        return whole

    def has(self, span: range) -> bool:
        folder, own = self._find(span)
        return folder.has(own)

    def tidy(self) -> None:
        for folder in self.folders():
            folder.remove_earlier()
            if storage.exists(folder.path):
                folder.tidy()

    def _find(self, span: range) -> tuple[ResultFolder, range]:
        sample = holding(self.samples, span.start)
        return ResultFolder(sample.job, self.number), shifted(span, -sample.shards.start)


Results = ResultFolder | SampleResults


def results(job: Job, plan: Plan, folder: int) -> Results:
    """The results of any job."""
    if plan.has_samples:
        return SampleResults(job, folder, of(job, plan))
    return ResultFolder(job, folder)


def allow_empty(plan: Plan) -> bool:
    """Whether the plan has samples that were split with --allow-empty."""
    return isinstance(plan.details, SampleDetails) and plan.details.allow_empty
