"""`gpushard demo`. `.ci/run` also runs it from the built wheel, with real processes."""

import re
import runpy
import subprocess
import sys
from contextlib import chdir
from importlib import import_module
from types import SimpleNamespace
from unittest.mock import patch

import pytest
from support.helpers import call

from gpushard.commands.demo import tour


def run_in_this_process(command, cwd, **_):
    """Stand in for `subprocess.run`, which would import TensorFlow three more times."""
    with chdir(cwd):
        if command[1:3] == ["-m", "gpushard"]:
            call("", *command[3:])
        else:
            with patch.object(sys, "argv", command[1:]):
                runpy.run_path(command[1], run_name="__main__")
    return subprocess.CompletedProcess(command, 0)


@pytest.mark.tensorflow
def test_the_demo(monkeypatch):
    # The runtime must configure TensorFlow before its first import, or later tests are very slow.
    import_module("gpushard.models.runtimes.tensorflow")
    monkeypatch.setattr(tour, "subprocess", SimpleNamespace(run=run_in_this_process, PIPE=None))
    shown = call("demo").stdout
    assert "$ gpushard run --cpu 2 --python" in shown and "simulated" in shown
    assert float(re.search(r"Accuracy on the simulated data: ([\d.]+)%", shown)[1]) > 85
