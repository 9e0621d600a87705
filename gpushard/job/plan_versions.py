"""Plan versions, which let a job be planned again without ever replacing a plan.

Each version has its own folder for its plan and results, so a result is never read with the wrong
plan. The current version is the highest one that has a plan. Every step in this module can safely
be interrupted and repeated.
"""

from contextlib import suppress
from dataclasses import replace

from gpushard.base import storage
from gpushard.job import plan as plans, versions
from gpushard.job.paths import Job

#: What is left of a discarded plan.
_STUB = {"format": versions.PLAN_VERSIONS}
#: A plan file smaller than this is a stub.
_STUB_BYTES = 20


def prepare_next(job: Job) -> Job:
    """Return the job at the plan version that a new plan should be saved under."""
    if not storage.exists(job.plan):
        return job
    # Without a higher format, an older gpushard would carry on with the first plan.
    plans.upgrade_format(job, versions.PLAN_VERSIONS)
    return job.next


def discard_earlier(job: Job) -> None:
    """Remove the results and other files of all earlier plan versions.

    Each earlier plan is replaced with a stub and not deleted, because a run learns that its plan is
    out of date by seeing that the next version's plan exists.
    """
    to_discard = []
    for version in reversed(range(job.plan_version)):
        old = replace(job, plan_version=version)
        if old.plan.stat().st_size < _STUB_BYTES:
            break  # Versions are discarded oldest first, so the rest are already stubs.
        to_discard.append(old)
    for old in reversed(to_discard):
        claims = [old.all_claims / name for name in storage.names(old.all_claims) if name.isdigit()]
        with suppress(OSError):
            for path in (old.all_results, old.all_prepared, old.all_failures, *claims):
                storage.remove(path)
            storage.replace_json(old.plan, _STUB)
