"""The option groups of the commands, and the request that `run` and `submit` build from them."""

import logging
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace

from gpushard.base import UsageError, console, flags
from gpushard.base.flags import SWITCH, Keywords, Options, Value, flag
from gpushard.job.paths import DEFAULT_JOB
from gpushard.merger.options import MergeOptions
from gpushard.runner.gpus.devices import DeviceOptions
from gpushard.runner.options import RunOptions
from gpushard.runner.workers import worker_table
from gpushard.runner.workers.python import functions
from gpushard.splitter.options import SplitOptions


@dataclass(frozen=True)
class PathOptions(Options):
    """The paths of a job. `submit` makes them absolute before it gives them to its jobs."""

    heading = "Job"
    input: tuple[str, ...] = flag(
        flags.several_locations("PATH"),
        "A file, folder, URL or quoted pattern to process. Repeat for more.",
        default=(),
        also=("-i",),
        submit="applied",
    )
    sheet: str | None = flag(
        flags.one_path("CSV"),
        "A sample sheet with the name and path of each sample, in place of -i. It implies --each.",
        submit="applied",
    )
    output: str | None = flag(
        flags.one_location("PATH"),
        "The path or URL for the merged results. The suffix chooses the format, and - is standard "
        "output.",
        also=("-o",),
        submit="applied",
    )
    job: str = flag(
        flags.one_path("DIR"),
        "The folder for the job's plan, results and logs.",
        default=DEFAULT_JOB,
        submit="applied",
    )

    def __post_init__(self) -> None:
        if self.sheet and self.input:
            raise UsageError("--sheet names the inputs, so leave out the other inputs.")

    @property
    def named(self) -> tuple[str, ...]:
        """What the splitter gets as its inputs, which may be the sheet."""
        return (self.sheet,) if self.sheet else self.input


def split_options(keywords: Keywords) -> SplitOptions:
    """Build the options for splitting from a command's keywords, including what --sheet implies."""
    options = flags.build(SplitOptions, keywords)
    return replace(options, each=True, from_sheet=True) if keywords.get("sheet") else options


@dataclass(frozen=True)
class MessageOptions(Options):
    """How much a command reports."""

    heading = "Messages"
    quiet: bool = flag(SWITCH, "Hide progress. Warnings and errors are still shown.", also=("-q",))
    verbose: bool = flag(
        SWITCH, "Also show the worker's files, and each shard as it finishes.", also=("-v",)
    )

    def __post_init__(self) -> None:
        if self.quiet and self.verbose:
            raise UsageError("--quiet and --verbose contradict each other. Give one of them.")


def verbosity(keywords: Keywords) -> AbstractContextManager[None]:
    """Return a context in which the keywords `quiet` and `verbose` set the logging level."""
    options = flags.build(MessageOptions, keywords)
    if options.quiet:
        return console.logging_level(max(logging.WARNING, console.LOGGER.level))
    if options.verbose:
        return console.logging_level(logging.DEBUG)
    return nullcontext()


def _read_tolerance(flag: str, value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 <= value < 1:
        raise UsageError(f"{flag} takes a number from 0 to below 1, such as 0.01, not {value!r}.")
    return value


@dataclass(frozen=True)
class TrialOptions(Options):
    """The options that `trial` takes in addition to those of `run`."""

    heading = "Trial"
    tolerance: float | None = flag(
        Value("FRACTION", _read_tolerance, float),
        "The relative difference between two floats that counts as rounding. The default is 1e-5, "
        "or 0.005 for results in a lower precision than float32.",
    )


@dataclass(frozen=True)
class TryingOptions(Options):
    """The options with which `run` tries a worker on the start of the input."""

    heading = "Trying a worker"
    limit: int | None = flag(
        flags.number(1),
        "Run only the first N records, as a job of their own. Its folder and its output get "
        "first-N in their names.",
        submit="not offered",
    )
    debug: bool = flag(
        SWITCH,
        "Run the worker on the first shard in this terminal, where print, breakpoint() and "
        "tracebacks show. Nothing is kept.",
        submit="not offered",
    )

    def __post_init__(self) -> None:
        if isinstance(self.limit, bool):
            raise UsageError("--limit takes a number of records, not True.")

    def reject(self, subcommand: str) -> None:
        """Raise UsageError if any of the flags is set, for a command that does not have them."""
        if given := flags.first_changed(self):
            raise UsageError(f"{given.spelled} belongs to `run`, and not to `{subcommand}`.")


#: The groups whose flags are keywords of `split`, `run`, `merge` and `status`, in the order in
#: which --help-all lists them.
GROUPS: list[type[Options]] = [
    PathOptions,
    DeviceOptions,
    *worker_table.OPTIONS,
    RunOptions,
    TryingOptions,
    SplitOptions,
    MergeOptions,
    MessageOptions,
]


@dataclass(frozen=True)
class RunRequest:
    """All the options of `run`. `submit` and `trial` take the same options."""

    paths: PathOptions
    worker: tuple[Options, ...]
    devices: DeviceOptions
    running: RunOptions
    splitting: SplitOptions
    merging: MergeOptions
    messages: MessageOptions
    trying: TryingOptions
    #: The pickle of each of the keywords `python` and `prepare` that was an object, not a name.
    pickled: tuple[functions.PickledWorker, ...] = ()

    @classmethod
    def from_keywords(cls, keywords: Keywords) -> "RunRequest":
        """Check the keywords of `gpushard.run`, and sort them into their groups."""
        pickled = []
        for keyword in ("python", "prepare"):
            if callable(keywords.get(keyword)):
                function = functions.pickle_worker(keywords[keyword], keyword)
                pickled.append(function)
                keywords = {**keywords, keyword: function.flag}
        paths = flags.build(PathOptions, keywords)
        outputs = () if paths.output is None else (paths.output,)
        return cls(
            paths,
            tuple(flags.build(group, keywords) for group in worker_table.OPTIONS),
            flags.build(DeviceOptions, keywords),
            flags.build(RunOptions, keywords),
            # The output may lie in an input folder, and must not be treated as an input.
            replace(split_options(keywords), exclude=outputs),
            flags.build(MergeOptions, keywords),
            flags.build(MessageOptions, keywords),
            flags.build(TryingOptions, keywords),
            tuple(pickled),
        )

    def to_arguments(self, *more_groups: Options) -> list[str]:
        """Return the flags of a command line that makes the same request."""
        groups = (self.paths, self.devices, self.running, self.trying, self.splitting, self.merging)
        return flags.to_arguments(
            *more_groups, *groups, self.messages, *self.worker, include_applied=True
        )

    def __post_init__(self) -> None:
        merge_flag = flags.first_changed(self.merging)
        if merge_flag and self.paths.output is None:
            raise UsageError(f"{merge_flag.spelled} affects only the merge, so it needs -o.")
