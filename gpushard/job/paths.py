"""Every path in the job folder. docs/job-folder.md describes the files."""

import os
import shlex
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from gpushard.base import UsageError, flags, storage

DEFAULT_JOB = "gpushard-job"
#: The empty file that marks a folder as a job folder.
MARKER = ".gpushard"


@dataclass(frozen=True)
class _FixedPath:
    """A descriptor for a path of `Job` that has a fixed name within one of the job's folders."""

    name: str
    folder: str = "root"  # The attribute of `Job` that gives the parent folder.

    def __get__(self, job: "Job", _: type) -> Path:
        return Path(getattr(job, self.folder), self.name)


@dataclass(frozen=True)
class Job:
    """The paths of a job folder, or of one sample in that folder, for one plan version.

    In the methods, `folder` is the number of a result folder.
    """

    root: Path
    plan_version: int = 0  # Starts at 0, and rises each time --rerun-changed makes a new plan.
    sample: str = ""  # The name of a dataset of --each, or empty for the job itself.

    # Each plan version of each dataset has its own copy of these paths.
    plan = _FixedPath("plan.json", "plan_dir")
    accepted_inputs = _FixedPath("accepted-inputs.json", "plan_dir")
    checksums = _FixedPath("checksums.json", "plan_dir")
    all_prepared = _FixedPath("prepared", "plan_dir")
    all_results = _FixedPath("results", "plan_dir")
    all_claims = _FixedPath("claims", "plan_dir")
    all_failures = _FixedPath("failures", "plan_dir")

    # All plan versions of one dataset share these paths.
    plan_versions_dir = _FixedPath("editions", "dataset_dir")
    input_warnings = _FixedPath("unusable-reads.tsv", "dataset_dir")
    skipped = _FixedPath("skipped.tsv", "dataset_dir")
    outputs = _FixedPath("outputs", "dataset_dir")
    merged = _FixedPath("merged.json", "dataset_dir")

    # The whole job shares these paths.
    all_samples = _FixedPath("samples")
    all_functions = _FixedPath("functions")
    generations = _FixedPath("generations")
    legacy_written = _FixedPath("generations/written")
    locks = _FixedPath("claims")
    logs = _FixedPath("logs")
    runs = _FixedPath("runs")
    patterns = _FixedPath("patterns.json")
    history = _FixedPath("history")

    @classmethod
    def at(cls, folder: str | os.PathLike[str]) -> "Job":
        """Return the job in the folder that --job names, at its latest plan version."""
        root = Path(flags.require_local("--job", os.fspath(folder)))
        return cls(root.absolute()).latest()

    @cached_property
    def dataset_dir(self) -> Path:
        """The folder shared by all plan versions of this dataset."""
        return self.all_samples / storage.digest(self.sample) if self.sample else self.root

    @cached_property
    def plan_dir(self) -> Path:
        """The folder that holds this version of the plan, and everything that belongs to it."""
        if self.plan_version:
            return self.plan_versions_dir / str(self.plan_version)
        return self.dataset_dir

    @property
    def next(self) -> "Job":
        """The same dataset at the next plan version, which may not exist yet."""
        return replace(self, plan_version=self.plan_version + 1)

    def latest(self) -> "Job":
        """Return the same dataset at the highest plan version that has a plan.

        Return this job itself if the dataset has had only one plan.
        """
        if not os.path.isdir(self.plan_versions_dir):
            return self
        versions = [int(name) for name in storage.names(self.plan_versions_dir) if name.isdecimal()]
        for version in sorted(versions, reverse=True):
            job = replace(self, plan_version=version)
            if storage.exists(job.plan):
                return job
        return self

    def create(self) -> None:
        """Create the job folder, or adopt an empty folder. Reject a folder of unrelated files."""
        if self.root.exists() and not self.root.is_dir():
            raise UsageError(f"{self.root} is a file, not a job folder. Name a folder with --job.")
        self.root.mkdir(parents=True, exist_ok=True)
        names = storage.names(self.root)
        if names and MARKER not in names and self.plan.name not in names:
            raise UsageError(
                f"{self.root} holds other files and is not a job folder. "
                "Name a new or empty folder with --job."
            )
        (self.root / MARKER).touch()
        self.locks.mkdir(exist_ok=True)
        self.plan_dir.mkdir(parents=True, exist_ok=True)

    def command(self, verb: str) -> str:
        """Return the command line that applies a subcommand, such as `merge`, to this job."""
        if self.root == Path(DEFAULT_JOB).absolute():
            return f"gpushard {verb}"
        return f"gpushard {verb} --job {shlex.quote(str(self.root))}"

    def prepared(self, name: str) -> Path:
        """Return the path of a file that `split` prepared: a copy of text, or a list of files."""
        return self.all_prepared / name

    def levels(self, volume: int, method: str) -> Path:
        """Return the file that caches a volume's intensity levels for one normalisation method."""
        return self.plan_dir / f"levels-{volume}-{storage.digest(method)[:8]}.json"

    def folded(self, digest: str) -> Path:
        """Return the file that caches a deepsignal checkpoint's folded weights."""
        return self.root / "folded" / f"{digest}.npz"

    def function(self, digest: str) -> Path:
        """Return the pickle of a worker that was given as a Python object."""
        return self.all_functions / f"{digest}.pickle"

    def generation(self, number: int) -> Path:
        """Return the file that describes a generation."""
        return self.generations / f"{number}.json"

    def last_worker(self, generation: int) -> Path:
        """Return the file with the settings that the generation's worker last ran with."""
        return self.generations / f"{generation}.worker.json"

    def baseline(self, generation: int) -> Path:
        """Return the file with the checksums of the generation's watched files."""
        return self.generations / f"{generation}.dependencies.json"

    def legacy_watched(self, generation: int) -> Path:
        """Return the file in which job formats 1 to 4 kept the baseline."""
        return self.generations / f"{generation}.watched.json"

    def side_files(self, generation: int, finding: str) -> Path:
        """Return the file with example names for one `side_files.Finding`."""
        return self.generations / f"{generation}.{finding}.json"

    def all_written(self, generation: int) -> Path:
        """Return the folder of marks for the files that the worker was seen to write."""
        return self.generations / f"{generation}.written"

    def written(self, generation: int, name: str) -> Path:
        """Return the mark which says that the worker writes the named dependency."""
        return self.all_written(generation) / f"{storage.digest(name)}.json"

    def results(self, folder: int) -> Path:
        """Return the path of a numbered result folder."""
        return self.all_results / str(folder)

    def receipt(self, folder: int, span: range, number: int) -> Path:
        """Return the path of a span's receipt. `number` rises each time a receipt is voided."""
        return self.results(folder) / receipt_name(span, number)

    def damage_mark(self, folder: int, span: range, number: int) -> Path:
        """Return the mark that voids the span's receipt with the same number."""
        return self.results(folder) / f"{_span_name(span)}.{number}.damaged"

    def result(self, folder: int, span: range, attempt: str) -> Path:
        """Return the path at which one attempt writes its result."""
        return self.results(folder) / f"{_span_name(span)}.{attempt}"

    def span_hint(self, folder: int, shard: int) -> Path:
        """Return the mark which says that a span of several shards may contain this shard."""
        return self.results(folder) / f"{shard:06}.spanned"

    def shard_warnings(self, folder: int, shard: int) -> Path:
        """Return the file with a shard's input warnings."""
        return self.results(folder) / f"{shard:06}.remarks"

    def skip_quota_entry(self, folder: int, number: int) -> Path:
        """Return the path of one entry of the skip quota. All samples share the same entries."""
        parent = self.root / "skips" / str(folder) if self.sample else self.results(folder)
        return parent / f"skip-{number}.json"

    def cleaned_mark(self, folder: int) -> Path:
        """Return the mark which says that `merge --clean` removed the results."""
        return self.results(folder) / "cleaned"

    def claims(self, generation: int) -> Path:
        """Return the folder of a generation's claims."""
        return self.all_claims / str(generation)

    def claim(self, generation: int, shard: int) -> Path:
        """Return the lease file that claims a shard."""
        return self.claims(generation) / f"{shard:06}"

    def lock(self, activity: str) -> Path:
        """Return this dataset's lease file for an activity such as splitting or merging."""
        name = f"{activity}-{self.dataset_dir.name}" if self.sample else activity
        return self.locks / name

    def failures(self, generation: int) -> Path:
        """Return the folder of a generation's failures."""
        return self.all_failures / str(generation)

    def failure(self, generation: int, shard: int) -> Path:
        """Return the file that describes a shard's latest failure."""
        return self.failures(generation) / f"{shard:06}.json"

    def shard_log(self, span: range, attempt: str) -> Path:
        """Return the log of one attempt at a span."""
        return self.logs / f"shard-{_span_name(span)}.{attempt}.log"

    def worker_log(self, worker: int, start: str) -> Path:
        """Return the log of one worker process. `start` is unique to that process."""
        return self.logs / f"worker-{worker}.{start}.log"

    def run(self, name: str) -> Path:
        """Return the heartbeat file of a run."""
        return self.runs / f"{name}.json"

    def run_record(self, name: str) -> Path:
        """Return the file with a run's provenance."""
        return self.history / f"{name}.json"

    def run_events(self, name: str) -> Path:
        """Return the file with a run's events."""
        return self.history / f"{name}.events"

    def hashes(self, digest: str) -> Path:
        """Return the file that caches the SHA-256 of one version of a dependency."""
        return self.history / "sha256" / f"{digest}.json"

    def script(self, name: str) -> Path:
        """Return the path of a batch script that `submit` writes."""
        return self.root / "scripts" / f"{name}.sh"

    def output(self, name: str) -> Path:
        """Return the file that records the size and checksum of one of the job's outputs."""
        return self.outputs / f"{name}.json"


def receipt_name(span: range, number: int) -> str:
    """Return the name of a span's receipt within its result folder."""
    return f"{_span_name(span)}.{number}.json"


def _span_name(span: range) -> str:
    """Return a span as file names have it: `000007` for one shard, `000007-000009` for several."""
    if len(span) > 1:
        return f"{span[0]:06}-{span[-1]:06}"
    return f"{span[0]:06}"
