"""The flags that say how a run deals with faults, and with a changed input or worker."""

from dataclasses import dataclass

from gpushard.base import UsageError, flags
from gpushard.base.flags import SWITCH, Options, flag


@dataclass(frozen=True)
class RunOptions(Options):
    """The options of a run that do not belong to the worker or to the devices."""

    heading = "Running"
    retries: int = flag(flags.number(0), "How many times to retry a shard that failed.", default=2)
    stall_timeout: float | None = flag(
        flags.SECONDS,
        "End a worker that is silent for this long; 0 means never. By default the limit adapts.",
    )
    scratch: str | None = flag(
        flags.absolute("DIR"), "Folder for the temporary {input} files. The default is $TMPDIR."
    )
    restart: bool = flag(SWITCH, "Discard the job's results and begin again.", submit="applied")
    keep_results: bool = flag(SWITCH, "Keep the existing results although the worker has changed.")
    accept_input: bool = flag(
        SWITCH, "Continue with an input that was only touched or copied.", submit="applied"
    )
    rerun_changed: bool = flag(
        SWITCH,
        "If the input or the worker has changed, compute again instead of stopping.",
        submit="applied",
    )

    def __post_init__(self) -> None:
        if self.restart and self.keep_results:
            raise UsageError(
                "--restart discards the results and --keep-results keeps them. Give one or the "
                "other."
            )
