"""Remember the patterns that named a job's inputs, so that later matches are noticed."""

import os
from collections.abc import Sequence
from contextlib import suppress

from gpushard.base import UsageError, storage
from gpushard.job import Job, Plan
from gpushard.splitter import patterns, planning
from gpushard.splitter.input_names import NamedInput, real_name, resolve_inputs


def save(job: Job, names: Sequence[str]) -> None:
    """Save the inputs as the user wrote them, if any is a pattern. Otherwise forget any."""
    with suppress(OSError):  # The job may be read-only.
        if any(patterns.has_wildcards(name) and not os.path.exists(name) for name in names):
            directories = [os.getcwd(), os.path.relpath(os.getcwd(), job.root)]
            storage.replace_json(job.patterns, {"names": names, "directories": directories})
        else:
            job.patterns.unlink(missing_ok=True)


def current_matches(job: Job, plan: Plan) -> list[NamedInput] | None:
    """Return the inputs that the saved patterns stand for now, or None if there are none.

    The job may have been moved, alone or with its inputs. So the patterns are tried from both the
    absolute and the relative directory, and count only where they match one of the plan's inputs.
    """
    if not storage.exists(job.patterns):
        return None
    saved = storage.read_json(job.patterns)
    planned = _planned_names(plan)
    outputs = planning.all_written_outputs(job)
    for directory in saved["directories"]:
        with suppress(UsageError):
            base = os.path.normpath(job.root / directory)
            matches = resolve_inputs(saved["names"], base, outputs)
            if any(real_name(str(named)) in planned for named in matches):
                return matches
    return None


def new_matches(job: Job, plan: Plan) -> list[str]:
    """Return the inputs that the saved patterns match now, but that the plan does not have."""
    planned = _planned_names(plan)
    names = map(str, current_matches(job, plan) or ())
    return [name for name in names if real_name(name) not in planned]


def without_new_matches(
    job: Job, plan: Plan, names: Sequence[str], inputs: list[NamedInput]
) -> list[NamedInput]:
    """Leave the later matches out of `inputs`, if `names` are the patterns of the split."""
    if not storage.exists(job.patterns) or storage.read_json(job.patterns)["names"] != list(names):
        return inputs
    later = set(map(real_name, new_matches(job, plan)))
    return [named for named in inputs if real_name(str(named)) not in later]


def _planned_names(plan: Plan) -> set[str]:
    return {real_name(entry.name) for entry in planning.named_inputs(plan)}
