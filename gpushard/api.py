"""The Python API: one function for each command.

Each keyword argument matches a flag in an option group. `with_arguments` copies the flag's help
into the function's docstring. Imports are inside the functions, so a call loads only what it needs.
"""

import inspect
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from gpushard.base import UsageError, flags, storage_errors
from gpushard.base.flags import PathLike, Paths
from gpushard.base.json_types import JsonObject
from gpushard.commands.docstrings import with_arguments
from gpushard.commands.methylation.options import (
    EvaluateOptions,
    ExtractPathOptions,
    FrequencyOptions,
    TableOutputOptions,
)
from gpushard.commands.options import (
    GROUPS,
    MessageOptions,
    PathOptions,
    RunRequest,
    TrialOptions,
    split_options,
    verbosity,
)
from gpushard.commands.report.options import ReportOptions
from gpushard.job import Job
from gpushard.job.paths import DEFAULT_JOB
from gpushard.merger.options import MergeOptions
from gpushard.runner.clusters.slurm_scripts import SlurmOptions
from gpushard.runner.gpus.devices import DeviceOptions
from gpushard.runner.workers.command.options import CommandOptions
from gpushard.training.options import (
    DeepsignalOptions,
    DenoiseOptions,
    GangOptions,
    KerasOptions,
    TrainOptions,
)

#: The option groups whose flags are the keywords of `train`.
TRAINING_GROUPS = (
    TrainOptions,
    KerasOptions,
    DenoiseOptions,
    DeepsignalOptions,
    DeviceOptions,
    GangOptions,
    MessageOptions,
)
_COMMAND = "A program to use as the worker, as a list of arguments. No shell is involved."


@with_arguments(
    GROUPS, inputs="A file, folder, URL or pattern, or a list of them.", more="Further inputs."
)
def split(
    inputs: Paths | None = None,
    *more: PathLike,
    sheet: PathLike | None = None,
    job: PathLike = DEFAULT_JOB,
    shards: int | None = None,
    shard_size: str | int | None = None,
    shard_records: int | None = None,
    each: bool = False,
    paired: bool = False,
    group_by: str | int | None = None,
    header: bool | None = None,
    format: str | None = None,
    keep_blank_lines: bool = False,
    allow_empty: bool = False,
    as_stored: bool = False,
    dataset: str | Iterable[str] | None = None,
    glob: str | Iterable[str] | None = None,
    tile: str | int | Iterable[int] | None = None,
    halo: str | int | Iterable[int] | None = None,
    align: str | int | Iterable[int] | None = None,
    axes: str | None = None,
    series: int | None = None,
    channels: str | int | Iterable[int] | None = None,
    normalize: str | None = None,
    pad: str | None = None,
    quiet: bool = False,
    verbose: bool = False,
) -> int:
    """Plan the shards of a dataset, and save the plan in the job folder.

    Returns:
        The number of shards.

    Raises:
        gpushard.Error: An input cannot be read, an option is invalid, or the job folder already
            holds a different plan.
    """
    keywords = dict(locals())
    from gpushard.splitter.datasets import splitting

    paths = flags.paths(more)
    if inputs is not None:
        paths = flags.paths(inputs) + paths
    paths = flags.build(PathOptions, {"input": paths, "sheet": sheet}).named
    options = split_options(keywords)
    with verbosity(keywords), storage_errors(job):
        plan = splitting.split(Job.at(job), paths, options)
    if plan.has_samples:
        from gpushard.commands.outputs import raise_for_rejected_samples

        raise_for_rejected_samples(Job.at(job), plan)
    return len(plan.shards)


@with_arguments(
    GROUPS,
    command=_COMMAND,
    python="A function, class or callable object to call with each batch, or its name as "
    '"FILE.py:NAME" or "MODULE:NAME".',
    prepare="A function, class or callable object to call with each record, in CPU processes that "
    "work ahead of the GPU. It can be named in the same way as `python`.",
    params="Keyword arguments for the Python worker and the preparer, as a dictionary.",
)
def run(
    command: Iterable[PathLike] | None = None,
    *,
    model: PathLike | None = None,
    python: str | Callable[..., object] | None = None,
    params: Mapping[str, object] | None = None,
    interpreter: PathLike | Sequence[PathLike] | None = None,
    explode: bool = False,
    files: bool = False,
    prepare: str | Callable[..., object] | None = None,
    prepare_workers: int | None = None,
    batch_budget: int | None = None,
    pad_value: float | str | Mapping[str, float] | None = None,
    input: Paths | None = None,
    sheet: PathLike | None = None,
    output: PathLike | None = None,
    job: PathLike = DEFAULT_JOB,
    gpus: str | int | Iterable[str | int] | None = None,
    cpu: int | None = None,
    workers_per_gpu: int = 1,
    gpus_per_worker: int = 1,
    ray: str | None = None,
    batch_size: int | None = None,
    signature: str | None = None,
    columns: str | int | Iterable[str | int] | None = None,
    keep_columns: str | int | Iterable[str | int] | None = None,
    unsafe_model: bool = False,
    precision: str | None = None,
    runtime: str | None = None,
    corrected_group: str | None = None,
    basecall_subgroup: str | None = None,
    motifs: str | Iterable[str] | None = None,
    mod_loc: int | None = None,
    normalize_method: str | None = None,
    reference: PathLike | None = None,
    positions: PathLike | None = None,
    kmer_len: int | None = None,
    cent_signals_len: int | None = None,
    expect: str | None = None,
    allow_nan: bool = False,
    skip_bad: int | None = None,
    output_header: int | None = None,
    output_suffix: str | None = None,
    keep_braces: bool = False,
    shards_per_start: int | str | None = None,
    scratch: PathLike | None = None,
    track: Paths | None = None,
    no_track: Paths | None = None,
    retries: int = 2,
    stall_timeout: float | None = None,
    restart: bool = False,
    keep_results: bool = False,
    accept_input: bool = False,
    rerun_changed: bool = False,
    limit: int | None = None,
    debug: bool = False,
    shards: int | None = None,
    shard_size: str | int | None = None,
    shard_records: int | None = None,
    each: bool = False,
    paired: bool = False,
    group_by: str | int | None = None,
    header: bool | None = None,
    format: str | None = None,
    keep_blank_lines: bool = False,
    allow_empty: bool = False,
    as_stored: bool = False,
    dataset: str | Iterable[str] | None = None,
    glob: str | Iterable[str] | None = None,
    tile: str | int | Iterable[int] | None = None,
    halo: str | int | Iterable[int] | None = None,
    align: str | int | Iterable[int] | None = None,
    axes: str | None = None,
    series: int | None = None,
    channels: str | int | Iterable[int] | None = None,
    normalize: str | None = None,
    pad: str | None = None,
    force: bool = False,
    clean: bool = False,
    first_header: bool = False,
    keep_first_lines: bool = False,
    join: Paths | None = None,
    part_size: str | int | None = None,
    blend: bool = False,
    labels: bool = False,
    preview: PathLike | None = None,
    quiet: bool = False,
    verbose: bool = False,
) -> JsonObject:
    """Compute the unfinished shards of a job, with one worker per GPU.

    If `input` is given, it is split first. If `output` is given, the results are merged into it
    afterwards. Name the worker with one of `command`, `model` and `python`, or with none of them
    to reuse the job's last worker. Repeat the call to resume an interrupted job.

    Returns:
        The job's status, as `gpushard.status` returns it. With `debug` there is no job, and the
        dictionary is empty.

    Raises:
        gpushard.Error: An option or input is invalid, the input or the worker has changed since
            the finished shards were computed, a shard keeps failing, or the merge fails.
            Finished shards are kept.
    """
    keywords = dict(locals())
    from gpushard.commands.run import run_job

    with verbosity(keywords), storage_errors(job):
        request = RunRequest.from_keywords(keywords)
        if request.trying.debug:
            from gpushard.commands.debug import debug_job

            debug_job(request)
            return {}
        finished_job = run_job(request)
    return status(job=finished_job.root)


@with_arguments([TrialOptions], command=_COMMAND, keywords="The keywords of `gpushard.run`.")
def trial(
    command: Iterable[PathLike] | None = None, *, tolerance: float | None = None, **keywords: Any
) -> JsonObject:
    """Use a subset of the input to check that sharding is safe, and estimate the job's time.

    Returns:
        The forecast, with the keys `workers`, `start_up_seconds`, `records_per_worker_second`,
        `seconds`, `result_bytes`, `output_bytes` and `seconds_with_spans`.

    Raises:
        gpushard.Error: Sharding changes the results, the worker fails, or `gpushard.run` would
            reject the request.
    """
    inspect.signature(run).bind(command, **keywords)  # raises TypeError for an unknown keyword
    from gpushard.commands.trial.steps import run_trial

    with verbosity(keywords), storage_errors(keywords.get("job", DEFAULT_JOB)):
        request = RunRequest.from_keywords({**keywords, "command": command})
        findings = run_trial(request, flags.build(TrialOptions, {"tolerance": tolerance}))
    findings.raise_if_different()
    return dict(vars(findings.forecast))


@with_arguments(
    [SlurmOptions],
    command=_COMMAND,
    keywords="The keywords of `gpushard.run`, except `gpus` and `ray`. If `python` is an object, "
    "it is saved in the job folder, even in a dry run.",
)
def submit(
    command: Iterable[PathLike] | None = None,
    *,
    tasks: int,
    gpus_per_task: int | None = None,
    time: str | int | None = None,
    memory: str | None = None,
    cpus: int | None = None,
    queue: str | None = None,
    merge_queue: str | None = None,
    account: str | None = None,
    setup: str | Iterable[str] | None = None,
    sbatch: str | Iterable[str] | None = None,
    merge_sbatch: str | Iterable[str] | None = None,
    max_requeues: int = 3,
    dry_run: bool = False,
    wait: bool = False,
    **keywords: Any,
) -> dict[str, str | None]:
    """Submit a job to Slurm as an array job, followed by a merge job if `output` is given.

    Returns:
        A dictionary with the two batch scripts under `array_script` and `merge_script`, and
        Slurm's job IDs under `array_id` and `merge_id`. `array_script` and `array_id` are None
        if every shard is already done. `merge_script` and `merge_id` are None without `output`.
        In a dry run, both IDs are None.

    Raises:
        gpushard.Error: `gpushard.run` would reject the request, Slurm rejects a job, or `wait` is
            set and the jobs end without a complete result.
    """
    slurm_keywords = dict(locals())
    inspect.signature(run).bind(command, **keywords)  # raises TypeError for an unknown keyword
    from gpushard.commands.submit import command_line_of, submit_job

    if tasks is None:
        raise UsageError("submit needs the number of tasks.")
    options = flags.build(SlurmOptions, slurm_keywords)
    with verbosity(keywords), storage_errors(keywords.get("job", DEFAULT_JOB)):
        request = RunRequest.from_keywords({**keywords, "command": command})
        return asdict(submit_job(request, options, command_line_of(request, options)))


@with_arguments(GROUPS)
def merge(
    output: PathLike,
    *,
    job: PathLike = DEFAULT_JOB,
    force: bool = False,
    clean: bool = False,
    first_header: bool = False,
    keep_first_lines: bool = False,
    join: Paths | None = None,
    part_size: str | int | None = None,
    blend: bool = False,
    labels: bool = False,
    preview: PathLike | None = None,
    partial: bool = False,
    ffn: PathLike | None = None,
    quiet: bool = False,
    verbose: bool = False,
) -> None:
    """Verify the shards' results and join them in input order.

    The output appears whole or not at all.

    Raises:
        gpushard.Error: A shard has no result or a damaged one, the results do not fit the output's
            format, or the output would replace a file that this job did not write.
    """
    keywords = dict(locals())
    from gpushard.commands.merge import merge_job

    check = flags.require_local if ffn else flags.check_location
    path = check("--output", os.fspath(output))
    place_in_errors = output if ffn else job  # --ffn does not use a job folder
    with verbosity(keywords), storage_errors(place_in_errors):
        merge_job(Job.at(job), path, flags.build(MergeOptions, keywords))


@with_arguments(
    TRAINING_GROUPS,
    command="A training script of your own, as a list of arguments. It is started once per GPU.",
)
def train(
    command: Iterable[PathLike] | None = None,
    *,
    input: Paths | None = None,
    output: PathLike | None = None,
    job: PathLike = DEFAULT_JOB,
    model: PathLike | None = None,
    targets: str | int | Iterable[str | int] | None = None,
    columns: str | int | Iterable[str | int] | None = None,
    loss: str | None = None,
    header: bool | None = None,
    format: str | None = None,
    dataset: str | Iterable[str] | None = None,
    as_stored: bool = False,
    unsafe_model: bool = False,
    denoise: bool = False,
    patch: int | None = None,
    depth: int | None = None,
    filters: int | None = None,
    axes: str | None = None,
    glob: str | Iterable[str] | None = None,
    deepsignal: bool = False,
    balance: bool = False,
    no_cnn: bool = False,
    no_rnn: bool = False,
    no_base: bool = False,
    pos_weight: float = 1,
    keep_prob: float = 0.5,
    decay_rate: float = 0.1,
    epochs: int | None = None,
    steps: int | None = None,
    batch_size: int | None = None,
    learning_rate: float | None = None,
    precision: str | None = None,
    validation: float | PathLike = 0.1,
    seed: int = 0,
    checkpoint_seconds: float = 60,
    preview: PathLike | None = None,
    force: bool = False,
    restart: bool = False,
    accept_input: bool = False,
    retries: int = 2,
    stall_timeout: float | None = None,
    torchrun: bool = False,
    parameter_servers: int = 0,
    gpus: str | int | Iterable[str | int] | None = None,
    cpu: int | None = None,
    workers_per_gpu: int = 1,
    gpus_per_worker: int = 1,
    ray: str | None = None,
    quiet: bool = False,
    verbose: bool = False,
) -> JsonObject:
    """Train a Keras model, a denoiser or deepsignal, or run a training script, on all devices.

    Repeat the call to resume the built-in trainer from its last checkpoint.

    Returns:
        The training's status: the value of "training" in `gpushard.status`.

    Raises:
        gpushard.Error: An option or input is invalid, the data or the settings have changed since
            the last checkpoint, or the training keeps failing.
    """
    keywords = dict(locals())
    from gpushard.commands.train import train_job

    with verbosity(keywords), storage_errors(job):
        train_job(flags.build(CommandOptions, keywords).command, keywords)
    return dict(status(job=job)["training"])


@with_arguments([*GROUPS, ExtractPathOptions])
def extract(
    *,
    input: Paths,
    output: PathLike,
    label: int | None = None,
    job: PathLike | None = None,
    cpu: int | None = None,
    corrected_group: str | None = None,
    basecall_subgroup: str | None = None,
    motifs: str | Iterable[str] | None = None,
    mod_loc: int | None = None,
    normalize_method: str | None = None,
    reference: PathLike | None = None,
    positions: PathLike | None = None,
    kmer_len: int | None = None,
    cent_signals_len: int | None = None,
    retries: int = 2,
    stall_timeout: float | None = None,
    restart: bool = False,
    accept_input: bool = False,
    rerun_changed: bool = False,
    shards: int | None = None,
    shard_size: str | int | None = None,
    shard_records: int | None = None,
    each: bool = False,
    glob: str | Iterable[str] | None = None,
    force: bool = False,
    clean: bool = False,
    quiet: bool = False,
    verbose: bool = False,
) -> JsonObject:
    """Write deepsignal's labelled features of re-squiggled reads, using the CPU.

    Repeat the call to resume an interrupted job.

    Returns:
        The job's status, as `gpushard.status` returns it.

    Raises:
        gpushard.Error: No read can be used, or `gpushard.run` would raise in the same case.
    """
    keywords = dict(locals())
    from gpushard.commands.methylation.extract import extract_features

    with verbosity(keywords):
        return status(job=extract_features(keywords).root)


@with_arguments(
    [FrequencyOptions, TableOutputOptions, MessageOptions],
    calls="A file of calls, or a list of them.",
    more="Further files of calls.",
)
def frequency(
    calls: Paths,
    *more: PathLike,
    output: PathLike,
    format: str | None = None,
    bed: bool = False,
    each: bool = False,
    combine_strands: bool = False,
    min_coverage: int = 1,
    prob_cf: float = 0,
    force: bool = False,
    scratch: PathLike | None = None,
    quiet: bool = False,
    verbose: bool = False,
) -> None:
    """Sum deepsignal's calls into a table with one row for each site.

    Raises:
        gpushard.Error: A file of calls is malformed, or the output cannot be written.
    """
    keywords = dict(locals())
    from gpushard.commands.methylation.frequency import write_sites

    paths = flags.paths(calls) + flags.paths(more)
    for path in paths:
        flags.require_local("The input", path)
    options = flags.build(FrequencyOptions, keywords)
    with verbosity(keywords), storage_errors(output):
        write_sites(paths, options, flags.build(TableOutputOptions, keywords))


@with_arguments(
    [EvaluateOptions, TableOutputOptions, MessageOptions],
    calls="A file of calls that `run` has made with --keep-columns label, or a list of them.",
)
def evaluate(
    calls: Paths = (),
    *,
    output: PathLike,
    positive: Paths | None = None,
    negative: Paths | None = None,
    frequency: PathLike | None = None,
    bisulfite: PathLike | None = None,
    min_bisulfite_coverage: int = 1,
    preview: PathLike | None = None,
    force: bool = False,
    scratch: PathLike | None = None,
    quiet: bool = False,
    verbose: bool = False,
) -> list[JsonObject]:
    """Compare calls with their true labels, or frequencies with bisulphite sequencing.

    Returns:
        The rows of the table that was written, as dictionaries. The first row is for all calls, or
        for all shared sites.

    Raises:
        gpushard.Error: An input is malformed, the calls are of one class only, the two tables do
            not fit each other, or an output cannot be written.
    """
    keywords = dict(locals())
    from gpushard.commands.methylation import evaluate as evaluation

    options = flags.build(EvaluateOptions, keywords)
    to = flags.build(TableOutputOptions, keywords)
    with verbosity(keywords), storage_errors(output):
        return evaluation.evaluate(flags.paths(calls), options, to)


@with_arguments(GROUPS)
def status(*, job: PathLike = DEFAULT_JOB) -> JsonObject:
    """Read the state of a job from its folder. This is safe while the job runs, from any host.

    Returns:
        The dictionary that `gpushard status --json` prints.

    Raises:
        gpushard.Error: The folder holds no job, or one in a newer format.
    """
    from gpushard.commands.status import job_status

    with storage_errors(job):
        return job_status(Job.at(job))


@with_arguments([PathOptions, MessageOptions, ReportOptions])
def report(
    *,
    output: PathLike = "report.html",
    job: PathLike = DEFAULT_JOB,
    force: bool = False,
    quiet: bool = False,
) -> Path:
    """Write one self-contained HTML page about a job. This is safe while the job runs.

    Returns:
        The path of the page.

    Raises:
        gpushard.Error: The folder holds no job, the extra `plots` is missing, or the output is
            some other file and `force` is not set.
    """
    keywords = dict(locals())
    from gpushard.commands.report.writing import write_report

    with verbosity(keywords), storage_errors(job):
        return write_report(Job.at(job), flags.build(ReportOptions, keywords))


@with_arguments([DeviceOptions], check="Run a small convolution on each GPU, with each runtime.")
def gpus(
    *, gpus: str | int | Iterable[str | int] | None = None, check: bool = False
) -> list[JsonObject]:
    """Describe the GPUs that a run would choose.

    Returns:
        A dictionary for each GPU, with the keys `gpu`, `entry`, `name`, `memory`, `usable`, `fault`
        and `runtimes`. The list is empty if there is no GPU.

    Raises:
        gpushard.Error: `gpus` names a GPU that is not available, or the driver is faulty.
    """
    from gpushard.commands.gpus import describe_selected

    return describe_selected(flags.build(DeviceOptions, {"gpus": gpus}).gpus, check=check)
