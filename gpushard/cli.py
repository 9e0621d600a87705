"""The command line. Each command imports its own machinery, so that the others start quickly."""

import json
import signal
import sys
from typing import Any, NoReturn

import click

from gpushard import api
from gpushard.base import Error, UsageError, console, flags, storage_errors
from gpushard.commands.command_line import HeadedCommand, options_like, options_of
from gpushard.commands.options import FrequencyOptions, RunRequest
from gpushard.job.paths import DEFAULT_JOB
from gpushard.runner.clusters.slurm_scripts import SlurmOptions
from gpushard.runner.gpus.devices import DeviceOptions
from gpushard.training.options import DenoiseOptions, GangOptions, KerasOptions, TrainOptions

_TAKES_COMMAND: dict[str, Any] = {
    "context_settings": {"allow_extra_args": True},
    "options_metavar": "[OPTIONS] [-- COMMAND...]",
}
_TRAINING = (TrainOptions, KerasOptions, DenoiseOptions, DeviceOptions, GangOptions)
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


class _Signalled(BaseException):
    pass


class _App(click.Group):
    command_class = HeadedCommand

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)  # in the order of a job's steps


@click.group(cls=_App, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="gpushard", message="gpushard %(version)s")
def app() -> None:
    """Split a dataset, run one inference worker per GPU, and merge the results in order."""


@app.command(params=options_like(api.split))
@click.argument("inputs", nargs=-1, required=True, metavar="INPUT...")
def split(inputs: tuple[str, ...], **keywords: Any) -> None:
    """Plan the shards of a dataset."""
    api.split(inputs, **keywords)


@app.command(params=options_like(api.run), **_TAKES_COMMAND)
def trial(**keywords: Any) -> None:
    """Rehearse on a sample, and see if sharding is safe.

    It takes the flags of `run`, and leaves nothing behind. It computes a sample whole and in
    parts, exits 1 if the results differ, and says how long the job should take.
    """
    from gpushard.commands.trial.steps import run_trial

    request = RunRequest.of({**keywords, "command": _command()})
    with storage_errors(request.places.job):
        findings = run_trial(request)
    print(findings, flush=True)
    findings.check()


@app.command(params=options_like(api.run), **_TAKES_COMMAND)
def run(**keywords: Any) -> None:
    """Work through the unfinished shards, one worker to a GPU.

    The worker is a --model, a --python function, or a command after --. A command gets its shards
    on standard input, and writes to standard output. Or it can name {input} and {output}; also
    {input2}, {output_dir}, {record}, {name}, {shard} and {worker}.
    """
    from gpushard.commands.run import run_job

    with storage_errors(keywords.get("job", DEFAULT_JOB)):
        run_job(RunRequest.of({**keywords, "command": _command()}))


@app.command(
    params=[
        *options_of(SlurmOptions),
        *(option for option in options_like(api.run) if option.flag.submit != "not offered"),
    ],
    **_TAKES_COMMAND,
)
def submit(**keywords: Any) -> None:
    """Submit the job to Slurm, as an array of tasks and a merge.

    The merge is queued only with -o. The worker is named as for `run`.
    """
    from gpushard.commands import submit as submitting

    request = RunRequest.of({**keywords, "command": _command()})
    with storage_errors(request.places.job):
        submitting.submit(request, flags.build(SlurmOptions, keywords), sys.argv[1:])


@app.command(params=options_like(api.merge))
def merge(**keywords: Any) -> None:
    """Verify the shards' results and join them in input order."""
    api.merge(**keywords)


@app.command(params=options_like(api.status))
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
def status(as_json: bool, **keywords: Any) -> None:
    """Show what is done, running and failed."""
    from gpushard.commands.status import render

    found = api.status(**keywords)
    print(json.dumps(found, indent=2) if as_json else render(found))


@app.command(
    params=[option for group in _TRAINING for option in options_of(group)], **_TAKES_COMMAND
)
def train(**keywords: Any) -> None:
    """Train on all of the GPUs.

    It trains a Keras --model, or a denoiser, to the same weights on any number of them. Or it
    starts the script after -- once for each, and fills in {rank} and {role}.
    """
    api.train(_command(), **keywords)


@app.command(params=options_of(FrequencyOptions))
@click.argument("calls", nargs=-1, required=True, metavar="CALLS...")
def frequency(calls: tuple[str, ...], **keywords: Any) -> None:
    """Sum deepsignal's calls into a table of sites.

    The calls may be plain or gzipped.
    """
    api.frequency(calls, **keywords)


@app.command()
@click.option("--gpus", "wanted", metavar="LIST", help="Show what this would select.")
@click.option("--check", is_flag=True, help="Run a small convolution on each, with each runtime.")
def gpus(wanted: str | None, check: bool) -> None:
    """Show the GPUs on offer, and where that list came from."""
    from gpushard.commands.gpus import show, show_check

    (show_check if check else show)(wanted)


@app.command()
@click.option("--folder", metavar="DIR", help="Keep the files here, in a new folder.")
def demo(folder: str | None) -> None:
    """Run a whole job on simulated data.

    It needs no download and no GPU.
    """
    from gpushard.commands.demo import tour

    with storage_errors(folder or "the temporary folder"):
        tour.run(folder and flags.require_local("--folder", folder))


def _command() -> list[str]:
    """The words after --, which `main` set aside."""
    context = click.get_current_context()
    if context.args:
        raise UsageError(
            f"Unexpected word {context.args[0]!r}. A command goes after --, a list has commas "
            "and no spaces (--gpus 0,1), and each input has its own -i."
        )
    words: list[str] = context.obj
    return words


def _on_signal(number: int, _frame: object) -> NoReturn:
    for other in _STOP_SIGNALS:
        signal.signal(other, signal.SIG_IGN)  # let the clean-up finish; it takes a second or two
    raise _Signalled(number)


def _signal_behind(error: BaseException | None) -> int | None:
    """Python and compiled modules wrap an exception that interrupts an import in their own."""
    while error is not None:
        if isinstance(error, _Signalled):
            return int(error.args[0])
        error = error.__cause__ or error.__context__
    return None


def main() -> None:
    words, command = sys.argv[1:], []
    if flags.REST in words and words[0] in (run.name, submit.name, trial.name, train.name):
        at = words.index(flags.REST)
        words, command = words[:at], words[at + 1 :]
    try:
        for number in _STOP_SIGNALS:
            is_ignored = signal.getsignal(number) == signal.SIG_IGN
            if not (number == signal.SIGHUP and is_ignored):  # as by nohup
                signal.signal(number, _on_signal)
        app(words, prog_name="gpushard", obj=command)
    except Error as error:
        console.info(f"error: {error}")
        sys.exit(error.exit_status)
    except BaseException as error:
        received = _signal_behind(error)
        if received is None:
            raise
        but = ", without --restart," if "--restart" in words else ""
        then = "" if words[:1] == [trial.name] else f" The same command{but} resumes."
        console.info(f"Stopped by {signal.Signals(received).name}.{then}")
        sys.exit(128 + received)
