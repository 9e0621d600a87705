"""The Python API. Each keyword is declared as a flag in one of the groups of options.

Each function imports its own machinery, because every worker imports this package.
"""

import inspect
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from gpushard.base import flags, storage_errors
from gpushard.base.flags import PathLike, Paths
from gpushard.job import Job
from gpushard.job.paths import DEFAULT_JOB


def split(
    inputs: Paths,
    *more: PathLike,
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
) -> int:
    """Plan the shards of a dataset, and return how many there are."""
    keywords = dict(locals())
    from gpushard.splitter.datasets import splitting
    from gpushard.splitter.options import SplitOptions

    names = flags.paths(() if inputs is None else inputs) + flags.paths(more)
    options = flags.build(SplitOptions, keywords)
    with storage_errors(job):
        plan = splitting.split(Job.at(job), names, options)
    if plan.has_samples:
        from gpushard.commands.outputs import refusal

        if error := refusal(Job.at(job), plan):
            raise error
    return len(plan.shards)


def run(
    command: Iterable[PathLike] | None = None,
    *,
    model: PathLike | None = None,
    python: str | Callable[..., Any] | None = None,
    params: Mapping[str, Any] | None = None,
    interpreter: PathLike | Sequence[PathLike] | None = None,
    explode: bool = False,
    input: Paths | None = None,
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
    blend: bool = False,
    labels: bool = False,
    preview: PathLike | None = None,
) -> dict[str, Any]:
    """Work through the unfinished shards. `input` splits first, and `output` merges after.

    `python` may be a function, class or callable object. Returns what `status` does.
    """
    keywords = dict(locals())
    from gpushard.commands.options import RunRequest
    from gpushard.commands.run import run_job

    with storage_errors(job):
        run_job(RunRequest.of(keywords))
    return status(job=job)


def trial(command: Iterable[PathLike] | None = None, **keywords: Any) -> dict[str, Any]:
    """Rehearse on a sample, with the keywords of `run`, and return the forecast for the job.

    It raises an error if sharding changes the results.
    """
    inspect.signature(run).bind(command, **keywords)
    from gpushard.commands.options import RunRequest
    from gpushard.commands.trial.steps import run_trial

    with storage_errors(keywords.get("job", DEFAULT_JOB)):
        findings = run_trial(RunRequest.of({**keywords, "command": command}))
    findings.check()
    return dict(vars(findings.forecast))


def merge(
    output: PathLike,
    *,
    job: PathLike = DEFAULT_JOB,
    force: bool = False,
    clean: bool = False,
    first_header: bool = False,
    keep_first_lines: bool = False,
    join: Paths | None = None,
    blend: bool = False,
    labels: bool = False,
    preview: PathLike | None = None,
    partial: bool = False,
    ffn: PathLike | None = None,
) -> None:
    """Verify the shards' results and join them in input order."""
    keywords = dict(locals())
    from gpushard.commands.merge import merge_job
    from gpushard.merger.options import MergeOptions

    path = flags.require_local("--output", os.fspath(output))
    with storage_errors(output if ffn else job):
        merge_job(Job.at(job), path, flags.build(MergeOptions, keywords))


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
    epochs: int | None = None,
    steps: int | None = None,
    batch_size: int | None = None,
    learning_rate: float | None = None,
    validation: float | PathLike = 0.1,
    seed: int = 0,
    checkpoint_seconds: float = 60,
    preview: PathLike | None = None,
    force: bool = False,
    restart: bool = False,
    accept_input: bool = False,
    retries: int = 2,
    parameter_servers: int = 0,
    gpus: str | int | Iterable[str | int] | None = None,
    cpu: int | None = None,
    workers_per_gpu: int = 1,
    gpus_per_worker: int = 1,
    ray: str | None = None,
) -> dict[str, Any]:
    """Train a Keras model, a denoiser or a script on all devices. Returns the training's status."""
    keywords = dict(locals())
    from gpushard.commands import train as training
    from gpushard.runner.workers.command.options import CommandOptions

    with storage_errors(job):
        training.train(flags.build(CommandOptions, keywords).command, keywords)
    return dict(status(job=job)["training"])


def frequency(
    calls: Paths,
    *more: PathLike,
    output: PathLike,
    bed: bool = False,
    prob_cf: float = 0,
    force: bool = False,
    scratch: PathLike | None = None,
) -> None:
    """Sum deepsignal's calls into a table of sites."""
    keywords = dict(locals())
    from gpushard.commands.frequency import write_sites
    from gpushard.commands.options import FrequencyOptions

    paths = [
        flags.require_local("The input", path) for path in flags.paths(calls) + flags.paths(more)
    ]
    with storage_errors(output):
        write_sites(paths, flags.build(FrequencyOptions, keywords))


def status(*, job: PathLike = DEFAULT_JOB) -> dict[str, Any]:
    """The state of a job, as `gpushard status --json` prints it."""
    from gpushard.commands.status import with_training

    with storage_errors(job):
        return with_training(Job.at(job))


def gpus(
    *, gpus: str | int | Iterable[str | int] | None = None, check: bool = False
) -> list[dict[str, Any]]:
    """The GPUs that a run would choose. With `check`, each installed runtime is tried on each."""
    from gpushard.commands.gpus import gather
    from gpushard.runner.gpus.devices import DeviceOptions

    return gather(flags.build(DeviceOptions, {"gpus": gpus}).gpus, check=check)
