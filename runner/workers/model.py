"""The --model worker. gpushard/models/ recognises the model and loads it."""

from collections.abc import Iterator

from gpushard.job import WorkerSpec
from gpushard.job.result_details import TableForm
from gpushard.models import kinds as models
from gpushard.runner.workers import resident
from gpushard.runner.workers.attempt import Context, Worker
from gpushard.runner.workers.files import WorkerFile
from gpushard.runner.workers.kinds import Description


def describe(worker: WorkerSpec) -> Description:
    return Description(pairs_need="--python, or a command", text_form=TableForm.CALLS)


def files(worker: WorkerSpec, *, look_up: bool) -> Iterator[WorkerFile]:
    _, model = models.find(models.path_of(worker))
    yield WorkerFile.of("the model", model.files, loaded_once=True)


def start(context: Context) -> Worker:
    return resident.start(context, models.load)
