"""Open a source for a whole job, whether or not the job has samples."""

from collections.abc import Iterator

from gpushard.interfaces.batch import Batch
from gpushard.interfaces.source import Source
from gpushard.job import Job, Plan, datasets, plan as plans
from gpushard.splitter import dispatch, planning
from gpushard.splitter.datasets import finding
from gpushard.splitter.input_names import resolve_inputs
from gpushard.splitter.options import SplitOptions


def open_job(job: Job, plan: Plan) -> Source:
    """Return a source for all of a job's shards."""
    return SampleSource(job, plan) if plan.has_samples else dispatch.open_source(job, plan)


class SampleSource(Source):
    """The source for a job with --each. It delegates to the source of each shard's sample."""

    def __init__(self, job: Job, plan: Plan) -> None:
        super().__init__(job, plan)
        self._samples = datasets.list_datasets(job, plan)
        # Only one sample is open at a time, because there may be thousands.
        self._open_source: Source | None = None

    def dataset_of(self, index: int) -> tuple[Source, int]:
        sample = datasets.dataset_containing(self._samples, index)
        if not self._open_source or self._open_source.job != sample.job:
            self._open_source = dispatch.open_source(sample.job, plans.load(sample.job))
        return self._open_source, sample.shards.start

    def batches(self, index: int, size: int) -> Iterator[Batch[object]]:
        source, first_shard = self.dataset_of(index)
        return source.batches(index - first_shard, size)

    def staged_bytes(self, index: int) -> int:
        source, first_shard = self.dataset_of(index)
        return source.staged_bytes(index - first_shard)

    def new_files(self) -> list[str]:
        """Return the inputs of new samples, and the new files within samples that are folders."""
        names = resolve_inputs([entry.name for entry in planning.named_inputs(self.plan)])
        known_names = {sample.name for sample in self._samples}
        known_names.update(datasets.rejected_samples(self.plan))
        options = SplitOptions().with_defaults_from(self.plan.options)
        paths = []
        for sample in finding.find_samples(self.job, names, options):
            if sample.name not in known_names:
                inputs = list(map(str, sample.inputs))
                paths += [f"{inputs[0]} (the sample {sample.name})"] if sample.row else inputs
        for source in self._folder_samples():
            paths += planning.new_input_files(source)
        return paths

    def check_listed_files(self) -> None:
        for source in self._folder_samples():
            source.check_listed_files()

    def _folder_samples(self) -> Iterator[Source]:
        """Yield the source of each sample that is a folder of files."""
        for sample in self._samples:
            first_shard = self.plan.shards[sample.shards.start]
            if self.plan.inputs[first_shard.input].kind == "folder":
                yield dispatch.open_source(sample.job, plans.load(sample.job))
