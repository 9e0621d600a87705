"""A job is a list of datasets, each with a plan, results and an output of its own.

A plain job has one dataset, which has no name and whose folder is the job's. With --each, every
sample is a dataset. The scheduler sees one list of shards, numbered through all of the datasets.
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
class Dataset:
    job: Job  # the paths of its own plan and results
    shards: range  # their numbers in the whole job

    @property
    def name(self) -> str:
        """The sample's name. It is empty for the dataset of a plain job."""
        return self.job.sample


def of(job: Job, plan: Plan) -> list[Dataset]:
    """Return the job's datasets, in the order of their shards."""
    if not isinstance(plan.details, SampleDetails):
        return [Dataset(job, range(len(plan.shards)))]
    found, first = [], 0
    groups = groupby(plan.shards, lambda shard: shard.input)
    for (name, plan_version), (_, shards) in zip(plan.details.samples, groups, strict=True):
        found.append(
            Dataset(Job(job.root, plan_version, name), range(first, first + len([*shards])))
        )
        first = found[-1].shards.stop
    return found


def refused(plan: Plan) -> dict[str, str]:
    """Return the samples that could not be split, and why. They have no shards."""
    return dict(plan.details.refused) if isinstance(plan.details, SampleDetails) else {}


def allow_empty(plan: Plan) -> bool:
    """Whether the plan has samples that were split with --allow-empty."""
    return isinstance(plan.details, SampleDetails) and plan.details.allow_empty


def holding(datasets: Sequence[Dataset], shard: int) -> Dataset:
    """Return the dataset that a shard of the whole job belongs to."""
    return datasets[bisect_right(datasets, shard, key=lambda dataset: dataset.shards.start) - 1]


@dataclass(frozen=True)
class Results:
    """The result folders of all of a job's datasets, read as one."""

    job: Job
    number: int  # of each dataset's result folder
    datasets: Sequence[Dataset]

    @property
    def first_ticket(self) -> Path:
        """This file exists if any record was skipped."""
        return self.datasets[0].job.skip_ticket(self.number, 0)

    def folders(self) -> Iterator[ResultFolder]:
        return (ResultFolder(dataset.job, self.number) for dataset in self.datasets)

    def receipts(self, listing: Listing | None = None) -> list[Receipt]:
        """Return the readable receipts in order, with their shards' numbers in the whole job."""
        found = []
        for span, number in (listing or self.list()).cover.items():
            folder, own_span = self._find(span)
            if receipt := folder.read(own_span, number):
                found.append(receipt if own_span == span else replace(receipt, shard=span.start))
        return found

    def list(self) -> Listing:
        whole = Listing()
        for dataset, folder in zip(self.datasets, self.folders(), strict=True):
            own, first = folder.list(), dataset.shards.start
            whole.cover |= {_shifted(span, first): number for span, number in own.cover.items()}
            whole.done |= {first + shard for shard in own.done}
            whole.stranded |= {first + shard for shard in own.stranded}
            whole.damaged |= {first + shard for shard in own.damaged}
            whole.cleaned = whole.cleaned or own.cleaned
        return whole

    def has(self, span: range) -> bool:
        folder, own_span = self._find(span)
        return folder.has(own_span)

    def tidy(self) -> None:
        """Remove what restarts and dead attempts left, and mark the results that are gone."""
        for folder in self.folders():
            folder.remove_earlier()
            if storage.exists(folder.path):
                folder.tidy()

    def _find(self, span: range) -> tuple[ResultFolder, range]:
        dataset = holding(self.datasets, span.start)
        return ResultFolder(dataset.job, self.number), _shifted(span, -dataset.shards.start)


def results(job: Job, plan: Plan, folder: int) -> Results:
    return Results(job, folder, of(job, plan))


def _shifted(span: range, by: int) -> range:
    return range(span.start + by, span.stop + by)
