"""The command line."""

import json
import signal
import sys
from typing import Annotated, Any, NoReturn

import typer

from gpushard import api
from gpushard.base import console
from gpushard.base.errors import Error, UsageError, storage_errors
from gpushard.commands.flags import like

_TAKES_COMMAND = ("run", "submit")
_STRAY = {"allow_extra_args": True}

app = typer.Typer(
    help="Split a dataset, run one inference worker per GPU, and merge the results in order.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)


class _Signalled(BaseException):
    pass


def _show_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(f"gpushard {version('gpushard')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version.")
    ] = False,
) -> None:
    pass


@app.command()
@like(api.split)
def split(inputs: Annotated[list[str], typer.Argument(metavar="INPUT...")], **flags: Any) -> None:
    """Plan the shards of a dataset."""
    api.split(inputs, **flags)


@app.command(context_settings=_STRAY, options_metavar="[OPTIONS] [-- COMMAND...]")
@like(api.run)
def run(context: typer.Context, **flags: Any) -> None:
    """Work through the unfinished shards, with one worker for each GPU.

    A command is run once for each shard, on standard input and output.
    Or it can name {input} and {output}; also {shard} and {worker}.
    """
    api.run(_command(context), **flags)


@app.command(context_settings=_STRAY, options_metavar="[OPTIONS] [-- COMMAND...]")
@like(api.run, without=("gpus", "ray"))
def submit(
    context: typer.Context,
    *,
    tasks: int,
    gpus_per_task: int | None = None,
    time: str | None = None,
    memory: str | None = None,
    cpus: int | None = None,
    queue: str | None = None,
    merge_queue: str | None = None,
    account: str | None = None,
    setup: list[str] | None = None,
    sbatch: list[str] | None = None,
    max_requeues: int = 3,
    dry_run: bool = False,
    wait: bool = False,
    **flags: Any,
) -> None:
    """Submit the job to Slurm: an array of tasks, and with -o a merge after them."""
    given = {**locals(), **flags, "command": _command(context)}
    from gpushard.commands import submit as submission
    from gpushard.job.paths import Job

    with storage_errors(flags["job"]):
        submission.submit(Job.at(flags["job"]), given, sys.argv[1:])


@app.command()
@like(api.merge)
def merge(**flags: Any) -> None:
    """Verify the shards' results and join them in input order."""
    api.merge(**flags)


@app.command()
@like(api.status)
def status(
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False, **flags: Any
) -> None:
    """Show what is done, running and failed."""
    from gpushard.commands import status as report

    found = api.status(**flags)
    print(json.dumps(found, indent=2) if as_json else report.render(found))


@app.command()
def frequency(
    calls: Annotated[list[str], typer.Argument(metavar="CALLS...")],
    output: Annotated[
        str, typer.Option("-o", "--output", metavar="PATH", help="The table; - is standard output.")
    ],
    bed: Annotated[bool, typer.Option("--bed", metavar="", help="Write bedMethyl.")] = False,
    prob_cf: Annotated[
        float,
        typer.Option(
            "--prob-cf", "--prob_cf", metavar="C", help="Drop calls with |prob_0 - prob_1| < C."
        ),
    ] = 0,
    force: Annotated[bool, typer.Option("--force", metavar="", help="Replace the output.")] = False,
    scratch: Annotated[
        str | None,
        typer.Option(metavar="DIR", help="Where to spill; by default beside the output."),
    ] = None,
) -> None:
    """Sum deepsignal's calls, plain or gzipped, into a table of sites."""
    from gpushard.commands import frequency as sites

    with storage_errors(output):
        sites.frequency(calls, output, bed=bed, prob_cf=prob_cf, force=force, scratch=scratch)


@app.command("gpus")
def list_gpus(
    gpus: Annotated[
        str | None, typer.Option(metavar="LIST", help="Show what this would select.")
    ] = None,
) -> None:
    """Show the GPUs on offer, and where that list came from."""
    from gpushard.runner import devices

    offered = devices.offer()
    print(f"On offer: {console.count(len(offered.gpus), 'GPU')}, by {offered.origin}.")
    for number, gpu in enumerate(offered.gpus):
        print(f"  --gpus {number}: {gpu.entry} {gpu.description}".rstrip())
    chosen = ", ".join(gpu.entry for gpu in devices.select(offered, gpus))
    print(f"`run{f' --gpus {gpus}' if gpus else ''}` would use {chosen or 'the CPU'}.")


@app.command()
def demo(
    folder: Annotated[
        str | None, typer.Option(metavar="DIR", help="Keep the files here, in a new folder.")
    ] = None,
) -> None:
    """Run a whole job on simulated data. It needs no download and no GPU."""
    from gpushard.commands.demo import tour

    with storage_errors(folder or "the temporary folder"):
        tour.run(folder)


def _command(context: typer.Context) -> list[str]:
    if context.args:
        raise UsageError(
            f"Unexpected word {context.args[0]!r}. A command goes after --, a list has commas "
            "and no spaces (--gpus 0,1), and each input has its own -i."
        )
    words: list[str] = context.obj
    return words


def _on_signal(number: int, _frame: object) -> NoReturn:
    for other in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(other, signal.SIG_IGN)  # let the clean-up finish; it takes a second or two
    raise _Signalled(number)


def main() -> None:
    words, command = sys.argv[1:], []
    if "--" in words and words[0] in _TAKES_COMMAND:
        words, command = words[: words.index("--")], words[words.index("--") + 1 :]
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # as by nohup
            signal.signal(number, _on_signal)
    try:
        app(words, prog_name="gpushard", obj=command)
    except Error as error:
        console.say(f"error: {error}")
        sys.exit(error.exit_status)
    except _Signalled as signalled:
        number = signalled.args[0]
        but = ", without --restart," if "--restart" in words else ""
        console.say(f"Stopped by {signal.Signals(number).name}. The same command{but} resumes.")
        sys.exit(128 + number)
