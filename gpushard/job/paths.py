"""The one owner of the job folder's paths. docs/job-folder.md describes the files."""

import os
import shlex
from dataclasses import dataclass
from pathlib import Path

from gpushard.base import storage
from gpushard.base.errors import UsageError

DEFAULT_JOB = "gpushard-job"
MARKER = ".gpushard"


@dataclass(frozen=True)
class Job:
    root: Path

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

    @property
    def plan(self) -> Path:
        return self.root / "plan.json"

    @property
    def accepted_inputs(self) -> Path:
        return self.root / "accepted-inputs.json"

    @property
    def all_prepared(self) -> Path:
        return self.root / "prepared"

    def prepared(self, name: str) -> Path:
        """What `split` made beside the plan: packs of text, and lists of files."""
        return self.all_prepared / name

    @property
    def generations(self) -> Path:
        return self.root / "generations"

    def generation(self, number: int) -> Path:
        return self.generations / f"{number}.json"

    def last_worker(self, number: int) -> Path:
        return self.generations / f"{number}.worker.json"

    @property
    def all_results(self) -> Path:
        return self.root / "results"

    def results(self, folder: int) -> Path:
        return self.all_results / str(folder)

    def receipt(self, folder: int, shard: int, number: int) -> Path:
        return self.results(folder) / f"{shard:06}.{number}.json"

    def damage_mark(self, folder: int, shard: int, number: int) -> Path:
        return self.results(folder) / f"{shard:06}.{number}.damaged"

    def result(self, folder: int, shard: int, attempt: str) -> Path:
        return self.results(folder) / f"{shard:06}.{attempt}"

    def shard_remarks(self, folder: int, shard: int) -> Path:
        return self.results(folder) / f"{shard:06}.remarks"

    @property
    def remarks(self) -> Path:
        return self.root / "unusable-reads.tsv"

    def cleaned_mark(self, folder: int) -> Path:
        return self.results(folder) / "cleaned"

    def claims(self, generation: int) -> Path:
        return self.root / "claims" / str(generation)

    def claim(self, generation: int, shard: int) -> Path:
        return self.claims(generation) / f"{shard:06}"

    @property
    def locks(self) -> Path:
        return self.root / "claims"

    def lock(self, activity: str) -> Path:
        return self.locks / activity

    def failures(self, generation: int) -> Path:
        return self.root / "failures" / str(generation)

    def failure(self, generation: int, shard: int) -> Path:
        return self.failures(generation) / f"{shard:06}.json"

    @property
    def logs(self) -> Path:
        return self.root / "logs"

    def shard_log(self, shard: int, attempt: str) -> Path:
        return self.logs / f"shard-{shard:06}.{attempt}.log"

    def worker_log(self, worker: int, start: str) -> Path:
        return self.logs / f"worker-{worker}.{start}.log"

    @property
    def runs(self) -> Path:
        return self.root / "runs"

    def run(self, name: str) -> Path:
        return self.runs / f"{name}.json"

    def script(self, name: str) -> Path:
        return self.root / "scripts" / f"{name}.sh"

    @property
    def outputs(self) -> Path:
        return self.root / "outputs"

    def output(self, name: str) -> Path:
        return self.outputs / f"{name}.json"
