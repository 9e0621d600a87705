"""Editions let a job be planned afresh, though no plan is ever replaced.

Each has a folder of its own for its plan and results, so no result can meet another plan. The
highest that has a plan is current. Every step here may be cut short, and repeated.
"""

from contextlib import suppress
from dataclasses import replace

from gpushard.base import storage
from gpushard.job import plan as plans, versions
from gpushard.job.paths import Job

_STUB = {"format": versions.PLAN_VERSIONS}
_STUB_BYTES = 20


def after(job: Job) -> Job:
    """The edition that a new plan for this job belongs to."""
    if not storage.exists(job.plan):
        return job
    # Without this, an older gpushard would go on with the first plan.
    plans.raise_format(job, versions.PLAN_VERSIONS)
    return job.next


def discard_earlier(job: Job) -> None:
    """Their plans are only emptied, as a run learns from the next one that it is out of date."""
    earlier = []
    for number in reversed(range(job.plan_version)):
        if (old := replace(job, plan_version=number)).plan.stat().st_size < _STUB_BYTES:
            break
        earlier.append(old)
    for old in reversed(earlier):
        claims = [old.all_claims / name for name in storage.names(old.all_claims) if name.isdigit()]
        with suppress(OSError):
            for path in (old.all_results, old.all_prepared, old.all_failures, *claims):
                storage.remove(path)
            storage.replace_json(old.plan, _STUB)
