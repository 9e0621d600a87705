"""Plan or open one dataset, which is either a pair of inputs or a kind from `input_table`."""

from pathlib import Path

from gpushard.base import UsageError
from gpushard.interfaces.source import Source
from gpushard.job import Job, Plan
from gpushard.job.plan_details import PairDetails
from gpushard.splitter import input_table
from gpushard.splitter.input_names import NamedInput
from gpushard.splitter.options import SplitOptions


def make_plan(job: Job, names: list[NamedInput], options: SplitOptions, folder: Path) -> Plan:
    """Plan a dataset. The planner may create `folder` for files that the plan refers to."""
    if options.paired and len(names) != 2:
        raise UsageError(
            f"--paired takes two inputs, not {len(names)}. For several pairs, add --each."
        )
    options.check_tile_flags()
    if options.paired and not options.is_tiled:
        from gpushard.splitter import pairs

        return pairs.make_plan(job, names, options, folder)
    return input_table.make_plan(job, names, options, folder)


def open_source(job: Job, plan: Plan) -> Source:
    """Return the source of one dataset. For a whole job, use `datasets.source.open_job`."""
    if plan.kind == PairDetails.kind:
        from gpushard.splitter import pairs

        return pairs.PairSource(job, plan)
    return input_table.open_source(job, plan)
