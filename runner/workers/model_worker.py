"""The worker kind for --model. The code in gpushard/models/ recognises and loads the model.

The three functions implement `worker_table.WorkerModule`.
"""

from gpushard.job import WorkerSpec
from gpushard.job.dependencies import Dependency
from gpushard.job.result_details import TableForm
from gpushard.models import bioimage_io, model_table
from gpushard.runner.workers import loaded_worker
from gpushard.runner.workers.context import Context, Worker
from gpushard.runner.workers.description import Description
from gpushard.runner.workers.discovery.words import Discovered


def describe(worker: WorkerSpec) -> Description:
    """Return the description, which is the same for every model."""
    return Description(missing_for_pairs="--python, or a command", text_form=TableForm.CALLS)


def files(worker: WorkerSpec, *, look_up: bool) -> Discovered:
    """Return the model's files as one dependency."""
    _, model = model_table.find(model_table.model_path(worker))
    bioimage_io.warn_about_processing(model.path)
    return Discovered([Dependency.from_paths("the model", model.files, loaded_once=True)])


def start(context: Context) -> Worker:
    """Load the model."""
    return loaded_worker.start(context, model_table.load)
