"""The one owner of the job folder's paths. docs/job-folder.md describes the files."""

import os
import shlex
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from gpushard.base import UsageError, flags, storage

DEFAULT_JOB = "gpushard-job"
MARKER = ".gpushard"


@dataclass(frozen=True)
class _Within:
    """An attribute of `Job` that is a fixed name within one of its folders."""

    name: str
    folder: str = "root"

    def __get__(self, job: "Job", _: type) -> Path:
        return Path(getattr(job, self.folder), self.name)


@dataclass(frozen=True)
class Job:
    """A job folder, or one sample in it, under one of its plans."""

    root: Path
    plan_version: int = 0  # the number of its plan, which --rerun-changed raises
    sample: str = ""  # the name of a dataset of --each

    plan = _Within("plan.json", "plan_dir")
    accepted_inputs = _Within("accepted-inputs.json", "plan_dir")
    checksums = _Within("checksums.json", "plan_dir")
    all_prepared = _Within("prepared", "plan_dir")
    all_results = _Within("results", "plan_dir")
    all_claims = _Within("claims", "plan_dir")
    all_failures = _Within("failures", "plan_dir")
    plan_versions_dir = _Within("editions", "dataset_dir")
    remarks = _Within("unusable-reads.tsv", "dataset_dir")
    skipped = _Within("skipped.tsv", "dataset_dir")
    outputs = _Within("outputs", "dataset_dir")
    merged = _Within("merged.json", "dataset_dir")
    all_samples = _Within("samples")
    all_functions = _Within("functions")
    generations = _Within("generations")
    legacy_written = _Within("generations/written")
    locks = _Within("claims")
    logs = _Within("logs")
    runs = _Within("runs")

    @classmethod
    def at(cls, folder: str | os.PathLike[str]) -> "Job":
        return cls(Path(flags.require_local("--job", os.fspath(folder))).absolute()).latest()

    @cached_property
    def dataset_dir(self) -> Path:
        """Has what lasts through all of its editions."""
        return self.all_samples / storage.digest(self.sample) if self.sample else self.root

    @cached_property
    def plan_dir(self) -> Path:
        """Has one plan, and all that belongs to that plan."""
        return (
            self.plan_versions_dir / str(self.plan_version)
            if self.plan_version
            else self.dataset_dir
        )

    @property
    def next(self) -> "Job":
        return replace(self, plan_version=self.plan_version + 1)

    def latest(self) -> "Job":
        names = (
            storage.names(self.plan_versions_dir) if os.path.isdir(self.plan_versions_dir) else []
        )
        numbers = sorted((int(name) for name in names if name.isdecimal()), reverse=True)
        plan_versions_dir = (replace(self, plan_version=number) for number in numbers)
        return next((job for job in plan_versions_dir if storage.exists(job.plan)), self)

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
        self.plan_dir.mkdir(parents=True, exist_ok=True)

    def command(self, verb: str) -> str:
        """What the user would type to apply `verb` to this job."""
        if self.root == Path(DEFAULT_JOB).absolute():
            return f"gpushard {verb}"
        return f"gpushard {verb} --job {shlex.quote(str(self.root))}"

    def prepared(self, name: str) -> Path:
        """What `split` made beside the plan: copies of text, and lists of files."""
        return self.all_prepared / name

    def levels(self, volume: int, method: str) -> Path:
        return self.plan_dir / f"levels-{volume}-{storage.digest(method)[:8]}.json"

    def folded(self, digest: str) -> Path:
        return self.root / "folded" / f"{digest}.npz"

    def function(self, digest: str) -> Path:
        return self.all_functions / f"{digest}.pickle"

    def generation(self, number: int) -> Path:
        return self.generations / f"{number}.json"

    def last_worker(self, number: int) -> Path:
        return self.generations / f"{number}.worker.json"

    def baseline(self, number: int) -> Path:
        return self.generations / f"{number}.dependencies.json"

    def legacy_watched(self, number: int) -> Path:
        return self.generations / f"{number}.watched.json"

    def side_files(self, number: int, finding: str) -> Path:
        return self.generations / f"{number}.{finding}.json"

    def all_written(self, number: int) -> Path:
        return self.generations / f"{number}.written"

    def written(self, number: int, name: str) -> Path:
        return self.all_written(number) / f"{storage.digest(name)}.json"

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
        """All samples share one set of these."""
        place = self.root / "skips" / str(folder) if self.sample else self.results(folder)
        return place / f"skip-{number}.json"

    def cleaned_mark(self, folder: int) -> Path:
        return self.results(folder) / "cleaned"

    def claims(self, generation: int) -> Path:
        return self.all_claims / str(generation)

    def claim(self, generation: int, shard: int) -> Path:
        return self.claims(generation) / f"{shard:06}"

    def lock(self, activity: str) -> Path:
        return self.locks / (f"{activity}-{self.dataset_dir.name}" if self.sample else activity)

    def failures(self, generation: int) -> Path:
        return self.all_failures / str(generation)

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
