"""Stand-ins for driving the scheduler without processes or waiting."""

from dataclasses import fields

from gpushard.job import generations
from gpushard.job.datasets import Dataset, Results
from gpushard.job.dependencies import Identity, Policy
from gpushard.job.paths import Job
from gpushard.job.results import Receipt
from gpushard.job.worker_spec import WorkerSpec
from gpushard.runner.messages import Exited
from gpushard.runner.scheduling.claims import Claims


class Clock:
    now = 1000.0

    def __call__(self):
        return self.now


class FakeChannel:
    """Remembers what the pool asks of a worker. The test replies for it, through `deliver`."""

    def __init__(self, setup, deliver):
        self.setup = setup
        self._deliver = deliver
        self.requests = []
        self.closed = None
        self.has_exited = False

    def deliver(self, reply):
        if isinstance(reply, Exited):
            self.has_exited = True
        self._deliver(reply)

    def send(self, request):
        self.requests.append(request)

    def close(self, *, at_once):
        self.closed = "at once" if at_once else "gently"
        if not self.has_exited:
            self.deliver(Exited(-15 if at_once else 0))

    def wait(self):
        pass


def new_job(**options):
    """A job folder and its generation. The scheduler needs no plan."""
    job = Job.at("job")
    job.create()
    incoming = generations.IncomingWorker(WorkerSpec("."), Identity({}, {}))
    return job, generations.enter(job, None, incoming, Policy(**options))


def new_claims(job, generation, shards, start, clock):
    results = Results(job, generation.folder, [Dataset(job, range(shards))])
    return Claims(results, generation.number, start, clock)


def publish(job, generation, shard, seconds=1.0, shards=1):
    blank = {field.name: field.type() for field in fields(Receipt)}
    receipt = Receipt(**blank | {"shard": shard, "seconds": seconds, "shards": shards})
    assert generation.results(job).publish(receipt)
    return receipt
