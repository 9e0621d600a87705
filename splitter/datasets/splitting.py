"""The splitter's entry points: make a job's plan, confirm its saved plan, or update that plan."""

from collections.abc import Sequence
from dataclasses import replace

from gpushard.base import ChangedError, Error, console, storage
from gpushard.job import Job, Plan, datasets, plan as plans, plan_versions
from gpushard.job.leases import hold_lease
from gpushard.job.plan_details import SampleDetails
from gpushard.splitter import patterns, planning, replanning, saved_patterns
from gpushard.splitter.datasets import plan as sample_plans
from gpushard.splitter.datasets.source import open_job
from gpushard.splitter.input_names import NamedInput, resolve_inputs
from gpushard.splitter.options import SplitOptions
from gpushard.splitter.replanning import RerunPolicy

_MAX_NEW_FILES_SHOWN = 10


def resolve(job: Job, names: Sequence[str]) -> list[NamedInput]:
    """Resolve the inputs that the user named. A pattern does not match the job's own outputs."""
    has_patterns = any(map(patterns.has_wildcards, names))
    return resolve_inputs(names, outputs=planning.all_written_outputs(job) if has_patterns else ())


def split(
    job: Job,
    names: Sequence[str],
    options: SplitOptions,
    *,
    resuming: bool = False,
    accept_input: bool = False,
) -> Plan:
    """Make the job's plan. If the job has a plan, check that it matches and return that plan.

    Args:
        job: The job to plan.
        names: The inputs, as the user wrote them.
        options: How to cut the inputs.
        resuming: If True, as for `run -i`, flags that are left out need not match the saved plan.
        accept_input: Whether --accept-input was given, so that inputs may have moved.
    """
    named_inputs = resolve(job, names)
    options = planning.with_inner_paths(options, named_inputs)
    if not storage.exists(job.plan):
        job.create()
        with hold_lease(job.lock("split"), "splitting"):
            if plan := _make_first_plan(job, named_inputs, options):
                saved_patterns.save(job, names)
                planning.announce(job, plan, options)
                return plan
    plan = plans.load(job)
    if resuming:  # As with a folder, `run` goes on without the later files, and reports them.
        named_inputs = saved_patterns.without_new_matches(job, plan, names, named_inputs)
        options = planning.with_inner_paths(options, named_inputs)
    planning.check_names(job, plan, named_inputs, accept_input=accept_input)
    planning.check_options(job, plan, options, resuming=resuming)
    plan = _verify_inputs(job, plan, named_inputs, accept_input=accept_input)
    if not resuming:
        shards = console.count(len(plan.shards), "shard")
        console.info(f"{job.root} already has this plan: {shards}.")
    return plan


def resume(job: Job, options: SplitOptions, *, accept_input: bool) -> Plan:
    """Check and return the job's saved plan, for a command that names no input."""
    plan = plans.load(job)
    planning.check_options(job, plan, options, resuming=True)
    return _verify_inputs(job, plan, None, accept_input=accept_input)


def split_changed(
    job: Job, names: Sequence[str], options: SplitOptions, rerun: RerunPolicy
) -> tuple[Job, Plan]:
    """Replan each dataset that has changed. Return the job at its latest version, and the plan.

    If `names` is empty, the inputs of the saved plan are used.
    """
    if names:
        named_inputs = resolve(job, names)
        job.create()
        saved_patterns.save(job, names)
    else:
        plan = plans.load(job)
        if any(entry.kind == "pipe" for entry in plan.inputs):
            return job, resume(job, options, accept_input=rerun.accept_input)
        options = options.with_defaults_from(plan.options)
        matches = saved_patterns.current_matches(job, plan)
        named_inputs = matches or resolve_inputs(_input_arguments(plan, options))
        job.create()
    options = planning.with_inner_paths(options, named_inputs)
    with hold_lease(job.lock("split"), "splitting"):
        job = job.latest()
        if options.each:
            return _replan_changed_samples(job, named_inputs, options, rerun)
        if saved_plan := replanning.reusable_plan(job, named_inputs, options, rerun):
            return job, saved_plan
        job, plan = replanning.replan(job, named_inputs, options, rerun)
    planning.announce(job, plan, options)
    return job, plan


def check_listed_files(job: Job, plan: Plan) -> None:
    """Reject edited files in an input folder, even if their shards are already done."""
    if any(entry.kind == "folder" for entry in plan.inputs):
        open_job(job, plan).check_listed_files()


def describe_new_files(job: Job, plan: Plan) -> str | None:
    """Return a note about the files that a folder, pattern or sheet has gained, or None."""
    try:
        paths = saved_patterns.new_matches(job, plan)
        if planning.can_grow(plan):
            with console.captured():  # The split has already given any warnings about the inputs.
                paths += planning.new_input_files(open_job(job, plan))
    except (OSError, Error):  # The folder is not accessible from this host.
        return None
    if not paths:
        return None
    listed = ", ".join(paths[:_MAX_NEW_FILES_SHOWN])
    if len(paths) > _MAX_NEW_FILES_SHOWN:
        listed += f" and {len(paths) - _MAX_NEW_FILES_SHOWN:,} more"
    return (
        f"{console.count(len(paths), 'file')} appeared in the input after the split, and will not "
        f"be in the output: {listed}. To include them, run with --rerun-changed."
    )


def describe_edited_rows(job: Job, plan: Plan) -> str | None:
    """Return a note if a sample's row of the sheet has changed since the split, or None."""
    try:
        with console.captured():
            sample_plans.verify_rows(job, plan)
    except ChangedError as error:
        return f"the results are those of an earlier sheet. {error}"
    except (OSError, Error):  # The sheet or an input is not accessible from this host.
        pass
    return None


def _input_arguments(plan: Plan, options: SplitOptions) -> list[str]:
    """Return the plan's named inputs as a user would write them, such as `reads.h5:/signals`."""
    paths = [entry.name for entry in planning.named_inputs(plan)]
    if not options.inner:
        return paths
    return [
        f"{path}:{inner}" if inner else path
        for path, inner in zip(paths, options.inner, strict=True)
    ]


def _make_first_plan(job: Job, names: list[NamedInput], options: SplitOptions) -> Plan | None:
    """Make the job's first plan and save it. Return None if another process saved a plan first."""
    if storage.exists(job.plan):
        return None
    if not options.each:
        return planning.make_and_save(job, names, options)
    storage.sweep(job.root)
    plan = sample_plans.plan_all(job, names, options, RerunPolicy(saves_checksums=False))
    return plan if plans.save(job, plan) else None


def _verify_inputs(
    job: Job, plan: Plan, names: list[NamedInput] | None, *, accept_input: bool
) -> Plan:
    """Reject inputs that have changed, in a job with or without samples. Return the plan."""
    if not plan.has_samples:
        return planning.verify_inputs(job, plan, names, accept_input=accept_input)
    new_locations = names if accept_input else None
    sample_plans.verify_samples(job, plan, new_locations, accept_input=accept_input)
    return plan


def _replan_changed_samples(
    job: Job, names: list[NamedInput], options: SplitOptions, rerun: RerunPolicy
) -> tuple[Job, Plan]:
    """Replan only the samples that have changed, so that the other samples keep their results."""
    if storage.exists(job.plan) and datasets.allows_empty(plans.load(job)):
        options = replace(options, allow_empty=True)
    plan = sample_plans.plan_all(job, names, options, rerun)
    if not storage.exists(job.plan) or not _is_saved(job, plan):
        if storage.exists(job.plan):
            _warn_of_renamed_samples(plans.load(job), plan)
        job = plan_versions.prepare_next(job)
        job.create()
        if not plans.save(job, plan) and not _is_saved(job, plan):
            raise plans.replanned_error()
        planning.announce(job, plan, options)
    plan_versions.discard_earlier(job)
    return job, plan


def _warn_of_renamed_samples(old_plan: Plan, new_plan: Plan) -> None:
    """Warn if an input has a new name, because its earlier output would then repeat its records."""
    old_names, new_names = _sample_names(old_plan), _sample_names(new_plan)
    names_in_use = set(new_names.values())
    renames = [
        f"{old_names[path]} is now {name}"
        for path, name in new_names.items()
        if path in old_names and old_names[path] not in names_in_use
    ]
    if renames:
        console.warn(
            "some samples have new names, and are computed again: "
            f"{console.excerpt(', '.join(renames), 400)}. Delete the outputs that have the old "
            "names. To fix the names, use --sheet."
        )


def _sample_names(plan: Plan) -> dict[str, str]:
    """Return the name of each sample, by the sample's first input."""
    if not isinstance(plan.details, SampleDetails):
        return {}
    numbers = dict.fromkeys(shard.input for shard in plan.shards)
    pairs = zip(numbers, plan.details.samples, strict=True)
    return {plan.inputs[number].name: name for number, (name, _) in pairs}


def _is_saved(job: Job, plan: Plan) -> bool:
    """Return whether the job's saved plan is the same as `plan`."""
    return storage.digest(plans.load(job).to_json()) == storage.digest(plan.to_json())
