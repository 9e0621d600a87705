"""A worker within the test's own process, for tests of formats, to which a process adds nothing.

It goes through the same `attempt` as any other, and a command is still a real process. What it
lacks is guardians and an environment of its own.
"""

import json
import sys
import tempfile
from contextlib import chdir, redirect_stderr, redirect_stdout
from pathlib import Path

from gpushard.base import processes, storage
from gpushard.runner import run
from gpushard.runner.messages import Exited, decode, encode
from gpushard.runner.workers import guardian, main
from gpushard.runner.workers.guest import writes
from gpushard.training import gang, trainer


class InlineChannel:
    """Has the shard done before `send` returns."""

    def __init__(self, setup, _variables, deliver):
        scratch = storage.temporary(Path(setup.scratch or tempfile.gettempdir()))
        self._deliver, self._directory = deliver, setup.worker["directory"]
        self._log = setup.log
        with chdir(self._directory):
            self._started = main.start(setup, processes.owner(), scratch, deliver)

    def send(self, request):
        if self._started:
            with chdir(self._directory), open(self._log, "a") as log, redirect_stderr(log):
                self._deliver(decode(encode(main.answer(*self._started, request))))

    def close(self, *, at_once):
        if self._started:
            self._started[1].close()
        writes.observe([], print)  # or the test's own writes would pass for the worker's
        self._deliver(Exited(0))

    def wait(self):
        pass


def train(members, _retries):
    """In place of a gang's processes: the built-in trainer, on one device."""
    log = members.training_dir.logs / "inline.log"
    orders = trainer.TrainerConfig(**json.loads(members.command_for(members.members[0])[-1]))
    with open(log, "w") as file, redirect_stdout(file):
        trainer.main(orders)
    members.on_poll(log)


def install(monkeypatch):
    monkeypatch.setattr(run, "LocalChannel", InlineChannel)
    monkeypatch.setattr(sys, "path", list(sys.path))  # a Python worker changes both
    monkeypatch.setattr(sys, "argv", list(sys.argv))
    monkeypatch.setattr(guardian, "adopt_orphans", lambda: None)
    monkeypatch.setattr(guardian, "has_children", lambda: False)
    monkeypatch.setattr(guardian, "die_with_parent", None)


def install_trainer(monkeypatch):
    monkeypatch.setattr(gang.Gang, "run", train)
