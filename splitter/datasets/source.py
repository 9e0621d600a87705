"""Lead from a shard of the whole job to the source of its sample."""

from collections.abc import Iterator
from typing import Any

from gpushard.interfaces.batch import Batch
from gpushard.interfaces.source import Source
from gpushard.job import Job, Plan, datasets, plan as plans
from gpushard.splitter import dispatch, planning
from gpushard.splitter.datasets import finding
from gpushard.splitter.input_names import locate
from gpushard.splitter.options import SplitOptions


def open_job(job: Job, plan: Plan) -> Source:
    """Return a source for all of a job's shards."""
    return SampleSource(job, plan) if plan.has_samples else dispatch.open_source(job, plan)


class SampleSource(Source):
    def __init__(self, job: Job, plan: Plan) -> None:
        super().__init__(job, plan)
        self._samples = datasets.of(job, plan)
        self._open: Source | None = None  # only one, as there may be thousands

    def dataset_of(self, index: int) -> tuple[Source, int]:
        sample = datasets.holding(self._samples, index)
        if not self._open or self._open.job != sample.job:
            self._open = dispatch.open_source(sample.job, plans.load(sample.job))
        return self._open, sample.shards.start

    def batches(self, index: int, size: int) -> Iterator[Batch[Any]]:
        source, first = self.dataset_of(index)
        return source.batches(index - first, size)

    def staged_bytes(self, index: int) -> int:
        source, first = self.dataset_of(index)
        return source.staged_bytes(index - first)

    def new_files(self) -> list[str]:
        names = locate([entry.path for entry in planning.named_in(self.plan)])
        known = {sample.name for sample in self._samples} | datasets.refused(self.plan).keys()
        options = SplitOptions().over(self.plan.options)
        found = finding.find(self.job, names, options)
        new = [str(named) for one in found if one.name not in known for named in one.inputs]
        for source in self._folder_samples():
            new += planning.arrived(source)
        return new

    def check_listed_files(self) -> None:
        for source in self._folder_samples():
            source.check_listed_files()

    def _folder_samples(self) -> Iterator[Source]:
        """Open each sample that is a folder of files."""
        for sample in self._samples:
            if self.plan.inputs[self.plan.shards[sample.shards.start].input].kind == "folder":
                yield dispatch.open_source(sample.job, plans.load(sample.job))
