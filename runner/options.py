"""How the user asked for a run to deal with faults, and with a changed input or worker."""

from dataclasses import dataclass

from gpushard.base import UsageError, flags
from gpushard.base.flags import SWITCH, Options, flag


@dataclass(frozen=True)
class RunOptions(Options):
    heading = "Running"
    retries: int = flag(flags.number(0), "Further attempts at a shard that failed.", default=2)
    stall_timeout: float | None = flag(
        flags.SECONDS, "End a worker silent for this long; 0 is never. By default it adapts."
    )
    scratch: str | None = flag(flags.absolute("DIR"), "Where {input} is put; by default $TMPDIR.")
    restart: bool = flag(SWITCH, "Discard the job's results and begin again.", submit="applied")
    keep_results: bool = flag(SWITCH, "Keep the results although the worker has changed.")
    accept_input: bool = flag(
        SWITCH, "Go on with an input that was only touched or copied.", submit="applied"
    )
    rerun_changed: bool = flag(
        SWITCH, "Compute afresh whatever has changed, instead of refusing.", submit="applied"
    )

    def __post_init__(self) -> None:
        if self.restart and self.keep_results:
            raise UsageError(
                "--restart discards the results and --keep-results keeps them. Give one."
            )
