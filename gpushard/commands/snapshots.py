"""Read a job's folder once, for `status` and for `report`."""

from dataclasses import dataclass, field
from functools import cached_property

from gpushard.base import storage
from gpushard.base.json_types import JsonObject
from gpushard.job import Generation, Job, Plan, datasets, generations, history, plan as plans
from gpushard.job.history import RunRecord
from gpushard.job.results import Listing, Receipt
from gpushard.training import folder as training_folder


@dataclass(frozen=True)
class Snapshot:
    """The state of a job folder, which may hold a plan, a training, or both."""

    job: Job
    records: list[RunRecord]
    training: JsonObject | None
    plan: Plan | None = None
    generation: Generation | None = None
    listing: Listing = field(default_factory=Listing)
    receipts: list[Receipt] = field(default_factory=list)

    def is_current(self, record: RunRecord) -> bool:
        """Return whether a record is among `current_records`."""
        return id(record) in self._current_record_ids

    def _worked_on_current_state(self, record: RunRecord) -> bool:
        """Return whether a run worked on what the job has now, and not on what was discarded."""
        if record.training_run:
            current = training_folder.current_run(training_folder.training_dir(self.job))
            return current is not None and current.root.name == record.training_run
        if record.subcommand == "train":  # A script keeps its own checkpoints.
            return True
        if not self.plan or not self.generation or record.result_folder != self.generation.folder:
            return False
        if record.plan_version == self.job.plan_version:
            return True
        # With --each, a new plan keeps the results of the samples that have not changed.
        return self.plan.has_samples and any(
            isinstance(event, history.Success) and event.token in self.tokens
            for event in history.read_events(self.job, record)
        )

    @cached_property
    def tokens(self) -> set[str]:
        """The `history.Success.token` of each result that the job has now."""
        return {history.token_of(receipt.file) for receipt in self.receipts}

    @cached_property
    def current_records(self) -> list[RunRecord]:
        """The records of the runs that worked on what the job has now."""
        return list(filter(self._worked_on_current_state, self.records))

    @cached_property
    def _current_record_ids(self) -> set[int]:
        return {id(record) for record in self.current_records}


def take_snapshot(job: Job) -> Snapshot:
    """Read the job. Raise UsageError if the folder holds neither a plan nor a training."""
    training = training_folder.status(job)
    if training and not storage.exists(job.plan):
        return Snapshot(job, history.read_records(job), training)
    plan = plans.load(job)
    generation = generations.latest(job)
    results = datasets.open_results(job, plan, generation.folder if generation else 0)
    listing = results.list()
    receipts = results.receipts(listing)
    return Snapshot(job, history.read_records(job), training, plan, generation, listing, receipts)
