"""The command line. Imports are inside the commands, so each loads only what it needs."""

import json
import signal
import sys
from typing import Any, NoReturn

import click

from gpushard import api
from gpushard.base import Error, UsageError, console, flags, storage_errors
from gpushard.commands.command_line import Subcommand, complete_file, options_like, options_of
from gpushard.commands.methylation.options import (
    EvaluateOptions,
    ExtractPathOptions,
    FrequencyOptions,
    TableOutputOptions,
)
from gpushard.commands.options import (
    MessageOptions,
    RunRequest,
    TrialOptions,
    TryingOptions,
    verbosity,
)
from gpushard.commands.report.options import ReportOptions
from gpushard.job.paths import DEFAULT_JOB
from gpushard.runner.clusters.slurm_scripts import SlurmOptions

#: click's settings for a command that takes a worker's command after --.
_TAKES_COMMAND: dict[str, Any] = {
    "context_settings": {"allow_extra_args": True},
    "options_metavar": "[OPTIONS] [-- COMMAND...]",
}
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


class _Signalled(BaseException):
    """Raised in the main thread when a signal asks the program to stop."""


class _App(click.Group):
    """A group that lists its commands in the order of a job's steps, not alphabetically."""

    command_class = Subcommand

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)


@click.group(
    cls=_App,
    context_settings={"help_option_names": ["-h", "--help"]},
    epilog="`gpushard COMMAND --help` shows a command's common flags, with examples.",
)
@click.version_option(package_name="gpushard", message="gpushard %(version)s")
def app() -> None:
    """Split a dataset, run one inference worker per GPU, and merge the results in order."""


@app.command(params=options_like(api.split))
@click.argument("inputs", nargs=-1, metavar="INPUT...", shell_complete=complete_file)
def split(inputs: tuple[str, ...], **keywords: Any) -> None:
    """Plan the shards of a dataset.

    The plan is saved in the job folder, for `run` or `submit`.
    """
    api.split(inputs, **keywords)


@app.command(
    params=[
        *options_of(TrialOptions),
        *(option for option in options_like(api.run) if option.heading != TryingOptions.heading),
    ],
    **_TAKES_COMMAND,
)
def trial(**keywords: Any) -> None:
    """Check that sharding is safe, and estimate the job's time.

    A trial computes a small part of the input twice, once whole and once in shards, and exits
    with status 1 if the results differ. It takes the flags of `run`, and leaves no files behind.
    """
    from gpushard.commands.trial.steps import run_trial

    request = RunRequest.from_keywords({**keywords, "command": _worker_command()})
    with verbosity(keywords), storage_errors(request.paths.job):
        findings = run_trial(request, flags.build(TrialOptions, keywords))
    print(findings, flush=True)
    findings.raise_if_different()


@app.command(params=options_like(api.run), **_TAKES_COMMAND)
def run(**keywords: Any) -> None:
    """Compute the unfinished shards, with one worker per GPU.

    With -i the input is split first, and with -o the results are merged afterwards. If a run is
    interrupted, repeat the command to resume it.

    The worker is a --model, a --python function, or a command after --. A command reads a shard
    from standard input and writes to standard output, unless it uses the placeholders {input} and
    {output}.
    """
    from gpushard.commands.run import run_job

    # This does not call `api.run`, which would also take the time to gather the job's status.
    with verbosity(keywords), storage_errors(keywords.get("job", DEFAULT_JOB)):
        request = RunRequest.from_keywords({**keywords, "command": _worker_command()})
        if keywords.get("debug"):
            from gpushard.commands.debug import debug_job

            debug_job(request)
        else:
            run_job(request)


@app.command(
    params=[
        *options_of(SlurmOptions),
        *(option for option in options_like(api.run) if option.flag.submit != "not offered"),
    ],
    **_TAKES_COMMAND,
)
def submit(**keywords: Any) -> None:
    """Submit the job to Slurm, as an array job.

    Name the worker as for `run`. With -o, a second Slurm job merges the results after the array
    has ended.
    """
    from gpushard.commands.submit import submit_job

    def print_id(role: str, job_id: str) -> None:
        print(role, job_id, flush=True)

    request = RunRequest.from_keywords({**keywords, "command": _worker_command()})
    options = flags.build(SlurmOptions, keywords)
    with verbosity(keywords), storage_errors(request.paths.job):
        submission = submit_job(request, options, sys.argv[1:], on_queued=print_id)
        if options.dry_run:
            scripts = [submission.array_script, submission.merge_script]
            print("\n".join(script for script in scripts if script), end="")


@app.command(params=options_like(api.merge))
def merge(**keywords: Any) -> None:
    """Verify the shards' results and join them in input order."""
    api.merge(**keywords)


@app.command(params=options_like(api.status))
@click.option("--json", "as_json", is_flag=True, help="Print the status as JSON.")
def status(*, as_json: bool, **keywords: Any) -> None:
    """Show which shards are done, running and failed."""
    from gpushard.commands.status_text import render

    job_status = api.status(**keywords)
    if as_json:
        print(json.dumps(job_status, indent=2))
    else:
        print(render(job_status))


@app.command(params=options_like(api.report, ReportOptions))
def report(**keywords: Any) -> None:
    """Write an HTML page with a job's timeline and provenance.

    The page says what limited the speed. The job may be finished, failed or still running.
    """
    api.report(**keywords)


@app.command(params=options_of(*api.TRAINING_GROUPS), **_TAKES_COMMAND)
def train(**keywords: Any) -> None:
    """Train a model on all of the GPUs.

    The built-in trainer takes a Keras --model, or trains a denoiser or deepsignal's network. To use
    your own training script instead, give its command after --. It is started once for each GPU,
    with {rank} and {role} filled in.
    """
    api.train(_worker_command(), **keywords)


@app.command(params=options_like(api.extract, ExtractPathOptions))
def extract(**keywords: Any) -> None:
    """Write deepsignal's features of reads, for training.

    The reads are fast5 files that Tombo has re-squiggled. The job runs on the CPU. If it is
    interrupted, repeat the command to resume it.
    """
    api.extract(**keywords)


@app.command(params=options_of(FrequencyOptions, TableOutputOptions, MessageOptions))
@click.argument("calls", nargs=-1, required=True, metavar="CALLS...", shell_complete=complete_file)
def frequency(calls: tuple[str, ...], **keywords: Any) -> None:
    """Sum deepsignal's calls into a table of sites.

    The files of calls may be TSV, CSV or Parquet. Text files may be compressed.
    """
    api.frequency(calls, **keywords)


@app.command(params=options_of(EvaluateOptions, TableOutputOptions, MessageOptions))
@click.argument("calls", nargs=-1, metavar="[CALLS]...", shell_complete=complete_file)
def evaluate(calls: tuple[str, ...], **keywords: Any) -> None:
    """Measure the accuracy of methylation calls.

    Give calls on known sites with --positive and --negative, or CALLS that `run` has made with
    --keep-columns label. Alternatively, compare a table of frequencies with bisulphite sequencing.
    """
    api.evaluate(calls, **keywords)


@app.command()
@click.option("--gpus", "selection", metavar="LIST", help="Show which GPUs this list would select.")
@click.option(
    "--check", is_flag=True, help="Run a small convolution on each GPU, with each runtime."
)
def gpus(*, selection: str | None, check: bool) -> None:
    """Show the available GPUs, and how they were found."""
    from gpushard.commands.gpus import show, show_check

    if check:
        show_check(selection)
    else:
        show(selection)


@app.command()
@click.option(
    "--folder",
    metavar="DIR",
    help="Keep the demo's files in this new folder.",
    shell_complete=complete_file,
)
def demo(folder: str | None) -> None:
    """Run a whole job on simulated data.

    The demo needs no download and no GPU.
    """
    from gpushard.commands.demo import tour

    if folder:
        flags.require_local("--folder", folder)
    with storage_errors(folder or "the temporary folder"):
        tour.run(folder)


def _worker_command() -> list[str]:
    """Return the arguments after --, and reject any stray argument that comes before --."""
    context = click.get_current_context()
    if context.args:
        raise UsageError(
            f"Unexpected argument {context.args[0]!r}. Put a command after --. Write a list with "
            "commas and no spaces (--gpus 0,1). Give each input its own -i."
        )
    command: list[str] = context.obj
    return command


def _split_off_command(arguments: list[str]) -> tuple[list[str], list[str]]:
    """Return gpushard's own arguments, and the worker's command that follows --."""
    if flags.REST in arguments and arguments[0] in (run.name, submit.name, trial.name, train.name):
        separator = arguments.index(flags.REST)
        return arguments[:separator], arguments[separator + 1 :]
    return arguments, []


def _handle_stop_signals() -> None:
    for number in _STOP_SIGNALS:
        if number == signal.SIGHUP and signal.getsignal(number) == signal.SIG_IGN:
            continue  # the program was started with nohup
        signal.signal(number, _on_signal)


def _on_signal(number: int, _frame: object) -> NoReturn:
    # Ignore further signals, so that the clean-up can finish. It takes a second or two.
    for stop_signal in _STOP_SIGNALS:
        signal.signal(stop_signal, signal.SIG_IGN)
    raise _Signalled(number)


def _signal_behind(error: BaseException | None) -> int | None:
    """Return the number of the signal that caused an exception, or None if no signal did.

    If a signal interrupts an import, Python or a compiled module may wrap `_Signalled` in
    another exception.
    """
    while error is not None:
        if isinstance(error, _Signalled):
            return int(error.args[0])
        error = error.__cause__ or error.__context__
    return None


def _report_stop(number: int, arguments: list[str]) -> None:
    message = f"Stopped by {signal.Signals(number).name}."
    if arguments and arguments[0] == trial.name:
        console.notice(message)
    elif "--restart" in arguments:
        console.notice(f"{message} To resume, repeat the command without --restart.")
    else:
        console.notice(f"{message} To resume, repeat the command.")


def main() -> None:
    """Run the command line, and turn errors and signals into messages and exit statuses."""
    console.use_standard_error()
    arguments, command = _split_off_command(sys.argv[1:])
    try:
        _handle_stop_signals()
        app(arguments, prog_name="gpushard", obj=command)
    except Error as error:
        console.error(str(error))
        sys.exit(error.exit_status)
    except BaseException as error:
        number = _signal_behind(error)
        if number is None:
            raise
        _report_stop(number, arguments)
        sys.exit(128 + number)
