"""The datasets of a job, each with its own plan, results and output.

A plain job has one dataset, which has no name and uses the job folder itself. With --each, every
sample is a dataset. The scheduler sees a single list of shards, numbered consecutively across all
of the datasets.
"""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import groupby
from pathlib import Path

from gpushard.base import storage
from gpushard.job.paths import Job
from gpushard.job.plan import Plan
from gpushard.job.plan_details import SampleDetails
from gpushard.job.results import Listing, Receipt, ResultFolder


@dataclass(frozen=True)
class Dataset:
    """One dataset of a job."""

    job: Job  # The paths of the dataset's own plan and results.
    shards: range  # The numbers that the dataset's shards have in the whole job.

    @property
    def name(self) -> str:
        """The sample's name, or an empty string for the dataset of a plain job."""
        return self.job.sample


def list_datasets(job: Job, plan: Plan) -> list[Dataset]:
    """Return the job's datasets, in the order of their shards."""
    if not isinstance(plan.details, SampleDetails):
        return [Dataset(job, range(len(plan.shards)))]
    datasets = []
    start = 0
    shards_by_input = groupby(plan.shards, lambda shard: shard.input)
    shard_counts = [len(list(shards)) for _, shards in shards_by_input]
    for (name, plan_version), count in zip(plan.details.samples, shard_counts, strict=True):
        sample_job = Job(job.root, plan_version, name)
        datasets.append(Dataset(sample_job, range(start, start + count)))
        start += count
    return datasets


def rejected_samples(plan: Plan) -> dict[str, str]:
    """Map each sample that could not be split, and so has no shards, to the reason."""
    return dict(plan.details.refused) if isinstance(plan.details, SampleDetails) else {}


def allows_empty(plan: Plan) -> bool:
    """Return whether the plan has samples that were split with --allow-empty."""
    return isinstance(plan.details, SampleDetails) and plan.details.allow_empty


def dataset_containing(datasets: Sequence[Dataset], shard: int) -> Dataset:
    """Return the dataset that contains a shard, given the shard's number in the whole job."""
    index = bisect_right(datasets, shard, key=lambda dataset: dataset.shards.start) - 1
    return datasets[index]


@dataclass(frozen=True)
class Results:
    """The result folders of all of a job's datasets, read as if they were one folder.

    The methods take and return shard numbers of the whole job.
    """

    job: Job
    number: int  # The number of the result folder, which is the same in every dataset.
    datasets: Sequence[Dataset]

    @property
    def first_quota_entry(self) -> Path:
        """The first entry of the skip quota. This file exists if any record was skipped."""
        return self.datasets[0].job.skip_quota_entry(self.number, 0)

    def folders(self) -> Iterator[ResultFolder]:
        """Yield the result folder of each dataset."""
        return iter(self._folder_by_name.values())

    def receipts(self, listing: Listing | None = None) -> list[Receipt]:
        """Return the readable receipts of the selected spans, in order."""
        listing = listing or self.list()
        receipts = []
        for span, receipt_number in listing.selected.items():
            folder, local_span = self._locate(span)
            receipt = folder.read(local_span, receipt_number)
            if receipt is None:
                continue
            if local_span != span:
                receipt = replace(receipt, shard=span.start)
            receipts.append(receipt)
        return receipts

    def list(self) -> Listing:
        """List every dataset's result folder, and combine the listings."""
        combined = Listing()
        for dataset, folder in zip(self.datasets, self.folders(), strict=True):
            local = folder.list()
            offset = dataset.shards.start
            for span, receipt_number in local.selected.items():
                combined.selected[_shifted(span, offset)] = receipt_number
            combined.done |= {offset + shard for shard in local.done}
            combined.stranded |= {offset + shard for shard in local.stranded}
            combined.damaged |= {offset + shard for shard in local.damaged}
            combined.cleaned |= local.cleaned
        return combined

    def has(self, span: range) -> bool:
        """Return whether every shard of the span is done."""
        folder, local_span = self._locate(span)
        return folder.has(local_span)

    def tidy(self) -> None:
        """Remove files left by restarts and dead attempts, and mark missing results as damaged."""
        for folder in self.folders():
            folder.remove_earlier()
            if storage.exists(folder.path):
                folder.tidy()

    @cached_property
    def _folder_by_name(self) -> dict[str, ResultFolder]:
        return {dataset.name: ResultFolder(dataset.job, self.number) for dataset in self.datasets}

    def _locate(self, span: range) -> tuple[ResultFolder, range]:
        """Return the span's result folder, and the span in the numbering of that folder."""
        dataset = dataset_containing(self.datasets, span.start)
        return self._folder_by_name[dataset.name], _shifted(span, -dataset.shards.start)


def open_results(job: Job, plan: Plan, folder: int) -> Results:
    """Return the results that the job's datasets have in the result folder numbered `folder`."""
    return Results(job, folder, list_datasets(job, plan))


def _shifted(span: range, offset: int) -> range:
    return range(span.start + offset, span.stop + offset)
