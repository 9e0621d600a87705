"""The worker kind of the `extract` command. gpushard/models/deepsignal/ does the extracting.

The three functions implement `worker_table.WorkerModule`.
"""

from gpushard.job import WorkerSpec
from gpushard.job.result_details import TableForm
from gpushard.models.deepsignal.options import ReadOptions
from gpushard.runner.workers import loaded_worker
from gpushard.runner.workers.context import Context, Worker
from gpushard.runner.workers.description import Description
from gpushard.runner.workers.discovery.words import Discovered
from gpushard.runner.workers.guest import loading


def describe(worker: WorkerSpec) -> Description:
    """Return the worker's description."""
    return Description(
        text_form=TableForm.LINES,
        advice_if_empty=worker.options(ReadOptions).advice_if_empty,
    )


def files(worker: WorkerSpec, *, look_up: bool) -> Discovered:
    """Return no files, because the flags name all that the results depend on."""
    return Discovered([], [])


def start(context: Context) -> Worker:
    """Read any reference and positions."""
    from gpushard.models.deepsignal import extractor

    loading.keep_freed_memory()
    with loaded_worker.checking_files(context):
        return loaded_worker.LoadedWorker(context, extractor.load(context.worker), None)
