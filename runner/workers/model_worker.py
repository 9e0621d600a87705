"""The worker kind for --model. The code in gpushard/models/ recognises and loads the model.

The three functions implement `worker_table.WorkerModule`.
"""

from dataclasses import replace

from gpushard.base import UsageError, flags
from gpushard.job import WorkerSpec
from gpushard.job.dependencies import Dependency
from gpushard.job.result_details import TableForm
from gpushard.models import bioimage_io, model_table
from gpushard.models.deepsignal.options import ReadOptions
from gpushard.models.options import FeedingOptions
from gpushard.runner.workers import loaded_worker
from gpushard.runner.workers.context import Context, Worker
from gpushard.runner.workers.description import Description
from gpushard.runner.workers.discovery.words import Discovered
from gpushard.runner.workers.feeding.preparers import start_preparers
from gpushard.runner.workers.guest import loading
from gpushard.runner.workers.python import user_code
from gpushard.runner.workers.python.options import CodeOptions


def describe(worker: WorkerSpec) -> Description:
    """Return the description, which does not depend on the kind of model."""
    description = replace(
        user_code.describe(worker),
        text_form=TableForm.CALLS,
        advice_if_empty=worker.options(ReadOptions).advice_if_empty,
    )
    if worker.options(FeedingOptions).prepare:
        return description
    if flag := flags.first_changed(worker.options(CodeOptions)):
        raise UsageError(f"{flag.spelled} applies only to --python or --prepare.")
    return replace(description, missing_for_pairs="--python, --prepare, or a command")


def files(worker: WorkerSpec, *, look_up: bool) -> Discovered:
    """Return the model's files as one dependency, and the files of any preparer."""
    _, model = model_table.find(model_table.model_path(worker))
    bioimage_io.warn_about_processing(model.path)
    model_files = Dependency.from_paths("the model", model.files, loaded_once=True)
    preparer = user_code.files(worker, look_up=look_up)
    return Discovered([model_files, *preparer.files], preparer.words)


def start(context: Context) -> Worker:
    """Load the model, while any preparers load too."""
    loading.keep_freed_memory()
    preparer = user_code.preparer_spec(context.worker, context.watch)
    with (
        loaded_worker.checking_files(context),
        start_preparers(context, preparer, as_arrays=True) as preparers,
    ):
        make_engine = model_table.load(context.worker)
        if preparers:
            preparers.wait_until_loaded()
        return loaded_worker.LoadedWorker(context, make_engine, preparers)
