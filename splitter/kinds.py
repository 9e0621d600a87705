"""The table of input kinds. Each module is imported only for a plan of its kind."""

from importlib import import_module
from pathlib import Path

from gpushard.errors import UsageError
from gpushard.job import Job
from gpushard.plan import Plan
from gpushard.splitter.options import SplitOptions
from gpushard.splitter.source import Source

#: Each names a module of this package, with its `make_plan`, and that module's Source class.
_SOURCES = {"text": "TextSource"}


def make_plan(job: Job, paths: list[Path], options: SplitOptions) -> Plan:
    plan: Plan = import_module("gpushard.splitter.text").make_plan(job, paths, options)
    return plan


def open_source(job: Job, plan: Plan) -> Source:
    if plan.kind not in _SOURCES:
        raise UsageError(f"{job.plan} is for {plan.kind!r} input, which needs a newer gpushard.")
    module = import_module(f"gpushard.splitter.{plan.kind}")
    source: Source = getattr(module, _SOURCES[plan.kind])(job, plan)
    return source
