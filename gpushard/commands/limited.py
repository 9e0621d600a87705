"""Name the job folder and the outputs of --limit, so that neither can pass for the whole."""

import os
from dataclasses import replace

from gpushard.base import UsageError, console, storage
from gpushard.base.remote import urls
from gpushard.commands.options import RunRequest
from gpushard.formats import format_table
from gpushard.job import Job, Plan, plan as plans
from gpushard.merger import destination
from gpushard.splitter import input_names, patterns


def apply(request: RunRequest) -> RunRequest:
    """Return the request for the job of --limit. Return any other request as it is."""
    limit = request.trying.limit
    paths = request.paths
    if limit is None:
        return request
    check_input_is_named(request)
    job = job_folder(paths.job, limit)
    output = paths.output and output_name(paths.output, limit)
    if output:
        _check_outside_inputs(output, paths.named)
    records = _describe(limit, each=request.splitting.each)
    console.notice(f"This job is limited to {records}. Its folder is {job}.")
    excluded = (*request.splitting.exclude, *([output] if output else []))
    return replace(
        request,
        paths=replace(paths, job=job, output=output),
        splitting=replace(request.splitting, limit=limit, exclude=excluded),
        # Someone who is trying a worker edits it between the runs.
        running=replace(request.running, rerun_changed=True),
    )


def check_input_is_named(request: RunRequest) -> None:
    """Reject --limit without -i, because the limited job cannot use the whole job's plan."""
    if request.trying.limit and not request.paths.named:
        raise UsageError("--limit makes a job of its own, so name the input with -i.")


def job_folder(job: str, limit: int) -> str:
    """Return the folder that takes the place of --job."""
    folder = os.path.abspath(job)
    return folder if folder.endswith(_mark("-", limit)) else folder + _mark("-", limit)


def follow_plan(request: RunRequest, job: Job) -> RunRequest:
    """Adapt a request without --limit to the job's saved plan, which may be limited."""
    if not storage.exists(job.plan):
        return request
    plan = plans.load(job)
    limit = plan.options.get("limit")
    if limit is None or request.splitting.limit:
        return request
    if request.paths.named:
        records = _describe(limit, each=plan.has_samples)
        raise UsageError(
            f"The job in {request.paths.job} is limited to {records}. For the whole input, name "
            "another folder with --job."
        )
    output = request.paths.output and output_for(plan, request.paths.output)
    return replace(request, paths=replace(request.paths, output=output))


def output_for(plan: Plan, output: str) -> str:
    """Return the name that an output of this plan gets."""
    limit = plan.options.get("limit")
    if limit is None:
        return output
    console.notice(f"This job is limited to {_describe(limit, each=plan.has_samples)}.")
    return output_name(output, limit)


def note(plan: Plan) -> str | None:
    """Return a note for `status` if the plan is limited."""
    limit = plan.options.get("limit")
    return f"this job is limited to {_describe(limit, each=plan.has_samples)}." if limit else None


def output_name(output: str, limit: int) -> str:
    """Mark an output's name before its format's suffixes: out.first-100.tsv.gz for out.tsv.gz."""
    mark = _mark(".", limit)
    folder, slash, name = output.rstrip("/").rpartition("/")
    if output == destination.STDOUT or f"{mark}." in f"{name}.":
        return output
    if os.path.exists(output) and not os.path.isfile(output) and not os.path.isdir(output):
        raise UsageError(f"The output {output} is not a plain file. For standard output, use -o -.")
    stem, suffix = os.path.splitext(name)
    format = format_table.for_file_name(name)
    if format.compression:
        stem, inner_suffix = os.path.splitext(stem)
        suffix = inner_suffix + suffix
    is_plain_folder = output.endswith("/") and format is format_table.LINES
    if is_plain_folder or "}" in suffix:  # The dot of {sheet.tissue} begins no suffix either.
        stem, suffix = name, ""
    ending = "/" if output.endswith("/") else ""
    return f"{folder}{slash}{stem}{mark}{suffix}{ending}"


def _mark(separator: str, limit: int) -> str:
    return f"{separator}first-{limit}"


def _describe(limit: int, *, each: bool) -> str:
    of_each = " of each sample" if each else ""
    return f"the first {console.count(limit, 'record')}{of_each} (--limit)"


def _check_outside_inputs(output: str, names: tuple[str, ...]) -> None:
    """Reject an output that the whole job would later take for one of its input files."""
    if output == destination.STDOUT:
        return
    absolute_output = _absolute(output) + ("/" if output.endswith("/") else "")
    for name in filter(patterns.has_wildcards, names):
        if patterns.would_match(_absolute(name), absolute_output):
            raise UsageError(
                f"{output} would match the input {name}, so the whole job would read it. With "
                "--limit, choose an output that does not match."
            )
    real_output = input_names.real_name(output)
    for named in input_names.resolve_inputs(names):
        if named.kind == "folder" and urls.is_within(
            real_output, input_names.real_name(str(named))
        ):
            raise UsageError(
                f"{output} would lie in the input folder {named}, where the whole job would read "
                "it. With --limit, choose an output outside that folder."
            )


def _absolute(name: str) -> str:
    return name.rstrip("/") if urls.is_url(name) else os.path.abspath(name)
