"""Every group of options, and the request that `run` and `submit` make of them."""

from collections.abc import Mapping
from dataclasses import MISSING, dataclass, replace
from functools import partial
from typing import Any

from gpushard.base import UsageError, flags
from gpushard.base.flags import SWITCH, Options, Value, flag
from gpushard.commands import output_names
from gpushard.job.paths import DEFAULT_JOB
from gpushard.merger.options import MergeOptions
from gpushard.runner.gpus.devices import DeviceOptions
from gpushard.runner.options import RunOptions
from gpushard.runner.workers import worker_table
from gpushard.runner.workers.python import functions
from gpushard.splitter.options import SplitOptions

_place = partial(flag, submit="applied")  # `submit` names these to its jobs by their whole paths


@dataclass(frozen=True)
class PathOptions(Options):
    heading = "Job"
    input: tuple[str, ...] = _place(
        flags.several_paths("PATH"), "Split this first. Repeat for more.", default=(), also=("-i",)
    )
    output: str | None = _place(
        flags.one_path("PATH"), "Merge into this; - is standard output.", also=("-o",)
    )
    job: str = _place(flags.one_path("DIR"), "The job folder.", default=DEFAULT_JOB)


@dataclass(frozen=True)
class FrequencyOptions(Options):
    heading = "Options"
    output: str = flag(
        flags.one_path("PATH"), "The table; - is standard output.", default=MISSING, also=("-o",)
    )
    bed: bool = flag(SWITCH, "Write bedMethyl.")
    prob_cf: float = flag(
        Value("C", lambda _, given: given, float),
        "Drop calls with |prob_0 - prob_1| < C.",
        default=0,
        also=("--prob_cf",),
    )
    force: bool = flag(SWITCH, "Replace the output.")
    scratch: str | None = flag(
        flags.one_path("DIR"), "Where to spill; by default beside the output."
    )

    def __post_init__(self) -> None:
        output_names.refuse_name("-o", self.output)
        if not 0 <= self.prob_cf <= 1:
            raise UsageError(f"--prob-cf takes a number from 0 to 1, not {self.prob_cf}.")


#: The groups whose flags are keywords of `split`, `run`, `merge` and `status`, in --help's order.
GROUPS: list[type[Options]] = [PathOptions, *worker_table.OPTIONS]
GROUPS += [DeviceOptions, RunOptions, SplitOptions, MergeOptions]


@dataclass(frozen=True)
class RunRequest:
    """The options of `run`, which `submit` takes too."""

    places: PathOptions
    worker: tuple[Options, ...]
    devices: DeviceOptions
    running: RunOptions
    splitting: SplitOptions
    merging: MergeOptions
    function: functions.Pickled | None = None  # if `python` was an object, not a name

    @classmethod
    def of(cls, keywords: Mapping[str, Any]) -> "RunRequest":
        function = None
        if callable(keywords.get("python")):
            function = functions.pickled(keywords["python"])
            keywords = {**keywords, "python": function.flag}
        places = flags.build(PathOptions, keywords)
        outputs = () if places.output is None else (places.output,)
        return cls(
            places,
            tuple(flags.build(group, keywords) for group in worker_table.OPTIONS),
            flags.build(DeviceOptions, keywords),
            flags.build(RunOptions, keywords),
            replace(flags.build(SplitOptions, keywords), exclude=outputs),
            flags.build(MergeOptions, keywords),
            function,
        )

    def __post_init__(self) -> None:
        if self.places.output is None and (given := next(flags.changed(self.merging), None)):
            raise UsageError(f"{given[0].spelled} is for merging, so it needs -o.")
