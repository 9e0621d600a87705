"""The one owner of the job folder's paths. docs/job-folder.md describes the files."""

import os
import shlex
from dataclasses import dataclass
from pathlib import Path

from gpushard.base import UsageError, storage

DEFAULT_JOB = "gpushard-job"
MARKER = ".gpushard"


@dataclass(frozen=True)
class _Within:
    """An attribute of `Job` that is a fixed name within its folder."""

    name: str

    def __get__(self, job: "Job", _: type) -> Path:
        return job.root / self.name


@dataclass(frozen=True)
class Job:
    root: Path

    plan = _Within("plan.json")
    accepted_inputs = _Within("accepted-inputs.json")
    all_prepared = _Within("prepared")
    all_functions = _Within("functions")
    generations = _Within("generations")
    all_written = _Within("generations/written")
    all_results = _Within("results")
    remarks = _Within("unusable-reads.tsv")
    skipped = _Within("skipped.tsv")
    locks = _Within("claims")
    logs = _Within("logs")
    runs = _Within("runs")
    outputs = _Within("outputs")

    @classmethod
    def at(cls, folder: str | os.PathLike[str]) -> "Job":
        return cls(Path(folder).absolute())

    def create(self) -> None:
        """Make the folder, or adopt an empty one. Never move in among a user's files."""
        if self.root.exists() and not self.root.is_dir():
            raise UsageError(f"{self.root} is a file, not a job folder. Name another with --job.")
        self.root.mkdir(parents=True, exist_ok=True)
        found = storage.names(self.root)
        if found and MARKER not in found and self.plan.name not in found:
            raise UsageError(
                f"{self.root} holds other files and is not a job folder. "
                "Name a new or empty folder with --job."
            )
        (self.root / MARKER).touch()
        self.locks.mkdir(exist_ok=True)

    def command(self, verb: str) -> str:
        """What the user would type to apply `verb` to this job."""
        if self == Job.at(DEFAULT_JOB):
            return f"gpushard {verb}"
        return f"gpushard {verb} --job {shlex.quote(str(self.root))}"

    def prepared(self, name: str) -> Path:
        """What `split` made beside the plan: copies of text, and lists of files."""
        return self.all_prepared / name

    def folded(self, digest: str) -> Path:
        return self.root / "folded" / f"{digest}.npz"

    def function(self, digest: str) -> Path:
        return self.all_functions / f"{digest}.pickle"

    def generation(self, number: int) -> Path:
        return self.generations / f"{number}.json"

    def last_worker(self, number: int) -> Path:
        return self.generations / f"{number}.worker.json"

    def watched(self, number: int) -> Path:
        return self.generations / f"{number}.watched.json"

    def written(self, name: str) -> Path:
        return self.all_written / f"{storage.digest(name)}.json"

    def results(self, folder: int) -> Path:
        return self.all_results / str(folder)

    def receipt(self, folder: int, span: range, number: int) -> Path:
        return self.results(folder) / f"{_numbers(span)}.{number}.json"

    def damage_mark(self, folder: int, span: range, number: int) -> Path:
        return self.results(folder) / f"{_numbers(span)}.{number}.damaged"

    def result(self, folder: int, span: range, attempt: str) -> Path:
        return self.results(folder) / f"{_numbers(span)}.{attempt}"

    def span_hint(self, folder: int, shard: int) -> Path:
        return self.results(folder) / f"{shard:06}.spanned"

    def shard_remarks(self, folder: int, shard: int) -> Path:
        return self.results(folder) / f"{shard:06}.remarks"

    def skip_ticket(self, folder: int, number: int) -> Path:
        return self.results(folder) / f"skip-{number}.json"

    def cleaned_mark(self, folder: int) -> Path:
        return self.results(folder) / "cleaned"

    def claims(self, generation: int) -> Path:
        return self.root / "claims" / str(generation)

    def claim(self, generation: int, shard: int) -> Path:
        return self.claims(generation) / f"{shard:06}"

    def lock(self, activity: str) -> Path:
        return self.locks / activity

    def failures(self, generation: int) -> Path:
        return self.root / "failures" / str(generation)

    def failure(self, generation: int, shard: int) -> Path:
        return self.failures(generation) / f"{shard:06}.json"

    def shard_log(self, span: range, attempt: str) -> Path:
        return self.logs / f"shard-{_numbers(span)}.{attempt}.log"

    def worker_log(self, worker: int, start: str) -> Path:
        return self.logs / f"worker-{worker}.{start}.log"

    def run(self, name: str) -> Path:
        return self.runs / f"{name}.json"

    def script(self, name: str) -> Path:
        return self.root / "scripts" / f"{name}.sh"

    def output(self, name: str) -> Path:
        return self.outputs / f"{name}.json"


def _numbers(span: range) -> str:
    return f"{span[0]:06}" + (f"-{span[-1]:06}" if len(span) > 1 else "")
