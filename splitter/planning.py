"""Make one dataset's plan, or confirm that its saved plan matches the inputs and flags."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from gpushard.base import ChangedError, UsageError, console, flags, permissions, processes, storage
from gpushard.base.errors import reading
from gpushard.base.remote import urls
from gpushard.formats import inspection
from gpushard.interfaces.source import Source
from gpushard.job import Input, Job, Plan, inputs, plan as plans
from gpushard.job.plan_details import (
    ArrayDetails,
    PairDetails,
    SampleDetails,
    TableDetails,
    TarDetails,
    TileDetails,
)
from gpushard.splitter import dispatch, limits
from gpushard.splitter.input_names import NamedInput, real_name
from gpushard.splitter.options import SplitOptions, check_shard_limit

#: The most inputs to list in an error that could be about any of them.
_MAX_INPUTS_SHOWN = 10
#: What messages call the saved options that are not flags of the same name.
_OPTION_NAMES = {"inner": "the dataset", "from_sheet": "--sheet"}


def with_inner_paths(options: SplitOptions, names: Sequence[NamedInput]) -> SplitOptions:
    """Return the options with `inner` set from inputs such as `reads.h5:/signals`."""
    inner = tuple(named.inner for named in names)
    return replace(options, inner=inner if any(inner) else None)


def named_inputs(plan: Plan) -> tuple[Input, ...]:
    """Return the inputs that the user named, without the files that they contain or link to."""
    if isinstance(
        plan.details,
        ArrayDetails | TableDetails | TarDetails | PairDetails | SampleDetails | TileDetails,
    ):
        return plan.inputs[: plan.details.named]
    return plan.inputs


def written_outputs(job: Job) -> list[str]:
    """Return the paths and URLs of the outputs that the job has written."""
    return list(storage.read_each(job.outputs, lambda path, **_: str(path)))


def all_written_outputs(job: Job) -> set[str]:
    """Return the outputs of the job and of all its samples. They may lie in an input folder."""
    outputs = set(written_outputs(job))
    for name in storage.names(job.all_samples):
        output_records = job.all_samples / name / job.outputs.name
        outputs.update(storage.read_each(output_records, lambda path, **_: str(path)))
    return outputs


def can_grow(plan: Plan) -> bool:
    """Return whether files can be added to a plan's inputs, because they are folders or a sheet."""
    return "from_sheet" in plan.options or any(entry.kind == "folder" for entry in plan.inputs)


def new_input_files(source: Source) -> list[str]:
    """Return the files added to an input folder since the split, except for the job's outputs."""
    if not can_grow(source.plan):
        return []
    outputs = written_outputs(source.job)

    def is_output(path: str) -> bool:
        real_path = real_name(path)
        return any(urls.is_within(real_path, output) for output in outputs)

    return [path for path in source.new_files() if not is_output(path)]


def check_options(job: Job, plan: Plan, options: SplitOptions, *, resuming: bool) -> None:
    """Reject options that differ from the plan's. With `resuming`, options may be left out."""
    requested = options.to_json()
    names = set(requested)
    if not resuming:
        names.update(plan.options)
    for name in sorted(names):
        if requested.get(name) != plan.options.get(name):
            flag = _OPTION_NAMES.get(name) or flags.flag_name(name)
            raise UsageError(
                f"{job.root} already holds a different split: {flag} was "
                f"{plan.options.get(name, 'not given')}. Name a new folder with --job."
            )


def make_and_save(job: Job, names: list[NamedInput], options: SplitOptions) -> Plan | None:
    """Make the dataset's plan and save it. Return None if another process saved a plan first."""
    storage.sweep(job.root)
    _remove_abandoned_folders(job)
    folder = job.prepared(processes.unique())
    # The job folder will hold results and perhaps a copy of the input, so it must be as private as
    # the input.
    originals = [named.path for named in names if named.kind != "pipe" and not named.remote]
    permissions.close_like(job.root, originals)
    try:
        for named in names:
            if named.kind == "file" and not named.remote:
                inspection.check(named.path)
        with reading(" or ".join(map(str, names[:_MAX_INPUTS_SHOWN]))):
            make_plan = limits.make_plan if options.limit else dispatch.make_plan
            plan = make_plan(job, names, options, folder)
        check_shard_limit(len(plan.shards))
        inputs.verify(job, plan.inputs)  # This rejects an input that is still being written.
        local_files = [Path(entry.path) for entry in plan.inputs if entry.size and not entry.url]
        permissions.close_like(job.root, local_files)
        if folder.exists():
            for path in [folder, *storage.files_under(folder)]:
                permissions.close_like(path, originals)
            storage.sync_contents(folder)
    except BaseException:
        storage.remove(folder)
        raise
    if plans.save(job, plan):
        return plan
    storage.remove(folder)
    return None


def _remove_abandoned_folders(job: Job) -> None:
    """Remove the folders of prepared files that killed splits have left behind."""
    # Find the dead owners before looking for the plan. In the other order, a split could save a
    # plan that needs its folder, and then exit, between the two checks.
    abandoned = [name for name in storage.names(job.all_prepared) if processes.is_orphan(name)]
    if not storage.exists(job.plan):
        for name in abandoned:
            storage.remove(job.prepared(name))


def confirm(
    job: Job, names: list[NamedInput], options: SplitOptions, *, resuming: bool, accept_input: bool
) -> Plan:
    """Return the saved plan. Raise an error unless the inputs and flags are the planned ones."""
    plan = plans.load(job)
    check_names(job, plan, names, accept_input=accept_input)
    check_options(job, plan, options, resuming=resuming)
    return verify_inputs(job, plan, names, accept_input=accept_input)


def check_names(job: Job, plan: Plan, names: list[NamedInput], *, accept_input: bool) -> None:
    """Reject inputs other than the plan's. With `accept_input`, the inputs may have moved."""

    def matches(named: NamedInput, entry: Input) -> bool:
        if named.kind != entry.kind.replace(inputs.ARRAY_FOLDER, "folder"):
            return False
        if bool(named.remote) != bool(entry.url):
            return False
        return accept_input or real_name(str(named)) == real_name(entry.name)

    planned = named_inputs(plan)
    if len(names) != len(planned) or not all(map(matches, names, planned)):
        first_paths = ", ".join(entry.name for entry in planned[:3])
        raise UsageError(
            f"{job.root} already holds a job for {first_paths}. Name a "
            "new folder with --job. If the data were only moved or copied, use `run -i` "
            "with --accept-input."
        )


def verify_inputs(
    job: Job, plan: Plan, names: list[NamedInput] | None, *, accept_input: bool
) -> Plan:
    """Reject inputs that have changed, and return the plan with the inputs' current paths.

    `names` says where the inputs are now. If `names` is None, the plan's paths are used.
    """
    entries = [
        _relocate(job, named, entry) for named, entry in zip(names or (), plan.inputs, strict=False)
    ]
    entries += plan.inputs[len(entries) :]
    return replace(plan, inputs=inputs.verify(job, entries, accept=accept_input))


def _relocate(job: Job, named: NamedInput, entry: Input) -> Input:
    """Return the plan's entry with the path of `named`. Read a pipe to verify its checksum."""
    if named.kind == "pipe":
        from gpushard.splitter.text import gzip_copy

        if gzip_copy.checksum(named) != entry.sample:
            raise ChangedError(
                f"The piped data differ from the data that {job.root} was split from. Name a new "
                f"folder with --job, or resume without an input: `{job.command('run')}`."
            )
    if entry.url:
        path = str(named) if entry.is_read_remotely else entry.path
        return replace(entry, path=path, url=str(named))
    return replace(entry, path=str(named))


def announce(job: Job, plan: Plan, options: SplitOptions) -> None:
    """Tell the user how many shards were made, and explain any difference from --shards."""
    if options.limit:
        return
    total = console.size(sum(entry.size for entry in plan.inputs))
    console.info(f"Split {total} into {console.count(len(plan.shards), 'shard')} in {job.root}.")
    if plan.has_samples or not options.shards:
        return
    if len(plan.shards) < options.shards:
        unit = "groups" if options.group_by else "records"
        console.info(f"That is fewer than the {options.shards:,} asked for, as {unit} stay whole.")
    if len(plan.shards) > options.shards:
        console.info(
            f"That is more than the {options.shards:,} asked for, as each input has its own shards."
        )
