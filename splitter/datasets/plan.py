"""Make a plan for each sample of --each, and a plan for the job that lists all their shards."""

import math
import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace

from gpushard.base import ChangedError, InputError, UsageError, console, storage
from gpushard.base.console import Message
from gpushard.base.remote.files import RemoteFolder
from gpushard.job import Input, Job, Plan, Shard, datasets, plan as plans, sheet_rows
from gpushard.job.plan_details import SampleDetails
from gpushard.splitter import planning, replanning
from gpushard.splitter.datasets import finding
from gpushard.splitter.datasets.finding import FoundSample
from gpushard.splitter.input_names import NamedInput, real_name, resolve_inputs
from gpushard.splitter.options import SplitOptions, check_shard_limit
from gpushard.splitter.replanning import RerunPolicy

#: The average number of shards per sample to aim for, so that the largest samples do not leave GPUs
#: idle at the end of a run.
_SHARDS_PER_SAMPLE = 8
#: `_SHARDS_PER_SAMPLE` never raises the total number of shards above this limit.
_ENOUGH_SHARDS = 400
#: Splitting a sample larger than this is slow, so the user is told about it.
_SLOW_BYTES = 1e8
_MAX_MESSAGES_SHOWN = 20


@dataclass(frozen=True)
class _PlanSummary:
    """The facts about a sample's plan that the job's plan needs."""

    plan_version: int
    unit: str
    input_bytes: int
    shards: tuple[Shard, ...]


def _summarise(sample_job: Job, plan: Plan) -> _PlanSummary:
    input_bytes = sum(entry.size for entry in plan.inputs)
    return _PlanSummary(sample_job.plan_version, plan.unit, input_bytes, plan.shards)


@dataclass
class _PlannerMessages:
    """The messages from planning the samples, grouped so that similar ones are shown only once.

    Messages have the same pattern if they differ only in numbers and in the input's path.
    """

    first_by_pattern: dict[str, Message] = field(default_factory=dict)
    count_by_pattern: Counter[str] = field(default_factory=Counter)

    def add(self, sample: FoundSample, messages: Sequence[Message]) -> None:
        """Collect the messages about one sample."""
        for message in dict.fromkeys(messages):
            without_path = str(message).replace(str(sample.inputs[0]), "")
            pattern = re.sub(r"\d[\d,.]*", "0", without_path)
            named_message = Message(message.level, f"{sample.name}: {message}")
            self.first_by_pattern.setdefault(pattern, named_message)
            self.count_by_pattern[pattern] += 1

    def show(self) -> None:
        """Print the first message of each pattern, with the number of similar messages."""
        for pattern, message in list(self.first_by_pattern.items())[:_MAX_MESSAGES_SHOWN]:
            text = message.text
            if similar := self.count_by_pattern[pattern] - 1:
                text += f" A similar message applies to {similar:,} more."
            console.show(Message(message.level, text))


def plan_all(job: Job, names: list[NamedInput], options: SplitOptions, rerun: RerunPolicy) -> Plan:
    """Plan every sample, and return the job's plan without saving it.

    A sample keeps its existing plan if that is still valid. A sample that cannot be split is listed
    in the job's plan with the reason, and does not stop the other samples.
    """
    options.check_tile_flags()
    samples = finding.find_samples(job, names, options)
    planned: dict[str, _PlanSummary] = {}
    rejected: dict[str, str] = {}
    for sample in samples:
        sample_job = Job(job.root, 0, sample.name).latest()
        with _recording_rejection(sample, rejected):
            sample_options = _options_for(sample, options)
            if plan := replanning.reusable_plan(sample_job, sample.inputs, sample_options, rerun):
                planned[sample.name] = _summarise(sample_job, plan)
    unplanned = [
        sample for sample in samples if sample.name not in planned and sample.name not in rejected
    ]
    if planned:
        console.info(f"Unchanged: {len(planned):,} of {console.count(len(samples), 'sample')}.")
    planned |= _replan_samples(job, unplanned, options, rerun, rejected)
    if not planned:
        first_reason = next(iter(rejected.values()))
        raise InputError(f"No sample can be split. {first_reason}")
    return _job_plan(job, names, samples, planned, rejected, options)


def verify_samples(
    job: Job, plan: Plan, names: list[NamedInput] | None, *, accept_input: bool
) -> None:
    """Reject samples that have changed. `names`, if given, says where the inputs are now."""
    options = SplitOptions().with_defaults_from(plan.options)
    if options.from_sheet and not names:
        names = resolve_inputs(plan.paths[:1])
    current = finding.find_samples(job, names, options) if names else []
    current_by_name = {sample.name: sample for sample in current}
    for sample in datasets.list_datasets(job, plan):
        if storage.exists(sample.job.next.plan):
            raise plans.replanned_error()
        if options.from_sheet:
            found = current_by_name.get(sample.name)
            _check_row(plan.paths[0], sample.job, found, accept_input=accept_input)
        if moved := current_by_name.get(sample.name):
            sample_options = replace(_options_for(moved, options), row=None, row_files=None)
            planning.confirm(
                sample.job, moved.inputs, sample_options, resuming=True, accept_input=accept_input
            )
        else:
            sample_plan = plans.load(sample.job)
            planning.verify_inputs(sample.job, sample_plan, None, accept_input=accept_input)


def verify_rows(job: Job, plan: Plan) -> None:
    """Reject samples whose rows have changed, if the job was split from a sheet."""
    options = SplitOptions().with_defaults_from(plan.options)
    if not options.from_sheet:
        return
    samples = finding.find_samples(job, resolve_inputs(plan.paths[:1]), options)
    current_by_name = {sample.name: sample for sample in samples}
    for sample in datasets.list_datasets(job, plan):
        _check_row(plan.paths[0], sample.job, current_by_name.get(sample.name), accept_input=True)


def _check_row(sheet: str, sample: Job, found: FoundSample | None, *, accept_input: bool) -> None:
    """Reject a sample whose row has changed, or whose row names a file that has changed."""
    plan = plans.load(sample)
    remedy = "Restore it, or run with --rerun-changed to compute the changed samples again."
    planned_inputs = [real_name(entry.name) for entry in planning.named_inputs(plan)]
    if found is None or found.row != sheet_rows.row_of(plan):
        raise ChangedError(
            f"The row of the sample {sample.sample} in {sheet} has changed. {remedy}"
        )
    if not accept_input and planned_inputs != [real_name(str(named)) for named in found.inputs]:
        raise ChangedError(
            f"The row of the sample {sample.sample} in {sheet} now leads to other files. If they "
            "were only moved, run with --accept-input. Otherwise run with --rerun-changed."
        )
    for path, stamp in plan.options.get("row_files", {}).items():
        if finding.file_stamp(path) != stamp:
            raise ChangedError(
                f"{path}, which the row of the sample {sample.sample} names, has changed. {remedy}"
            )


def _replan_samples(
    job: Job,
    samples: list[FoundSample],
    options: SplitOptions,
    rerun: RerunPolicy,
    rejected: dict[str, str],
) -> dict[str, _PlanSummary]:
    """Make a new plan for each sample, and add the samples that cannot be split to `rejected`.

    Each sample gets shards in proportion to its size, so that all shards are about equally large.
    """
    sizes = [sum(map(_size_on_disk, sample.inputs)) for sample in samples]
    total_shards = max(
        SplitOptions().shard_count(sum(sizes)),
        min(_ENOUGH_SHARDS, _SHARDS_PER_SAMPLE * len(samples)),
        options.min_shards,
    )
    total_size = sum(sizes) or 1
    planned = {}
    all_messages = _PlannerMessages()
    for sample, size in zip(samples, sizes, strict=True):
        if options.paired:
            console.info(f"Pair {sample.name}: {' and '.join(map(str, sample.inputs))}")
        elif size > _SLOW_BYTES:
            console.info(f"Splitting {sample.inputs[0]}.")
        shard_count = options.default_shards or max(1, math.ceil(total_shards * size / total_size))
        sample_options = replace(
            _options_for(sample, options), default_shards=shard_count, min_shards=1
        )
        sample_job = Job(job.root, 0, sample.name).latest()
        with _recording_rejection(sample, rejected), console.captured() as messages:
            sample_job, plan = replanning.replan(sample_job, sample.inputs, sample_options, rerun)
            planned[sample.name] = _summarise(sample_job, plan)
            all_messages.add(sample, messages)
    all_messages.show()
    return planned


def _options_for(sample: FoundSample, options: SplitOptions) -> SplitOptions:
    """Return the job's options as they apply to one sample."""
    globs = finding.globs_within_samples(options)
    options = replace(options, each=False, from_sheet=False, glob=globs, exclude=())
    options = replace(options, row=sample.row, row_files=sample.row_files)
    return planning.with_inner_paths(options, sample.inputs)


def _size_on_disk(named: NamedInput) -> int:
    if isinstance(named.remote, RemoteFolder):
        return sum(stamp.size for stamp in named.remote.objects.values())
    if named.remote:
        return named.remote.stamp.size
    total = 0
    for file in storage.files_under(named.path):
        with suppress(OSError):
            total += file.stat().st_size
    return total


@contextmanager
def _recording_rejection(sample: FoundSample, rejected: dict[str, str]) -> Iterator[None]:
    """Catch an error that concerns only this sample, and record the message in `rejected`."""
    try:
        yield
    except UsageError as error:
        rejected[sample.name] = str(error)
    except OSError as error:
        if not any(str(error.filename).startswith(str(named)) for named in sample.inputs):
            raise
        rejected[sample.name] = f"{error.filename}: {error.strerror}."


def _job_plan(
    job: Job,
    names: list[NamedInput],
    samples: list[FoundSample],
    planned: dict[str, _PlanSummary],
    rejected: dict[str, str],
    options: SplitOptions,
) -> Plan:
    """Return the plan that lists the shards of all planned samples.

    The plan's inputs are the named inputs, followed by the samples found in named folders. These
    entries hold no fingerprints, because each sample's own plan has them.
    """

    def entry_for(named: NamedInput, size: int) -> Input:
        if named.remote:
            return Input(str(named), "", size, 0, "", named.kind, url=str(named))
        return Input(str(named), os.path.relpath(named.path, job.root), size, 0, "", named.kind)

    entries = [entry_for(named, 0) for named in names]
    input_numbers = {named: number for number, named in enumerate(names)}
    units: dict[int, str] = {}
    shards: list[Shard] = []
    sample_versions = []
    for sample in samples:
        if sample.name not in planned:
            continue
        summary = planned[sample.name]
        entry = entry_for(sample.inputs[0], summary.input_bytes)
        number = input_numbers.get(sample.inputs[0])
        if number is None:
            number = len(entries)
            entries.append(entry)
        else:
            entries[number] = entry
        shards += [shard._replace(input=number) for shard in summary.shards]
        units[number] = summary.unit
        sample_versions.append((sample.name, summary.plan_version))
    check_shard_limit(len(shards))
    rejected_names = [sample.name for sample in samples if sample.name in rejected]
    details = SampleDetails(
        named=len(names),
        samples=sample_versions,
        units=[units.get(number, "") for number in range(len(entries))],
        refused=[(name, rejected[name]) for name in rejected_names],
        tiled=options.is_tiled,
        allow_empty=options.allow_empty,
    )
    return Plan("shards", tuple(entries), options.to_json(), details, tuple(shards))
