"""--param, and workers that are given to `gpushard.run` as objects."""

import subprocess
import sys
import threading
from functools import partial
from pathlib import Path

import h5py
import numpy as np
import pytest
from support.helpers import call, cli, lines, python, read, rows, write

import gpushard
from gpushard.runner.workers.discovery.fingerprint import Fingerprint

SHOW = "def f(batch, **given):\n    return [repr(given)] * len(batch)\n"
CELL = """
import dataclasses, enum, functools, re
import numpy as np
WORDS, WEIGHTS, PATTERN = {"a", "b", "c", ("d", 1)}, np.arange(5.0), re.compile("r")
@functools.cache
def weight(): return WEIGHTS.sum()
class Mode(enum.Enum):
    FAST = 1
@dataclasses.dataclass
class Scorer:
    scale: int = 2
    @functools.cached_property
    def size(self): return len(WORDS)
    @staticmethod
    def helper(x): return x in {"p", "q", "r"}
    @property
    def mode(self): return Mode.FAST
    def __call__(self, batch):
        number = self.size * self.scale + weight()
        return [(number, self.helper(x), PATTERN.sub("", x)) for x in batch]
"""


def test_values_are_json_where_they_parse():
    rows(1), write("w.py", SHOW)
    words = [
        "a=1",
        "b=[0.5, null]",
        "c=007",
        'd="1"',
        "e=x=y",
        "f=NaN",
        "g=",
        "h=1e999",
        "i=é $HOME",
    ]
    cli("run -i in.txt -o out.txt --python w.py:f", *(f"--param={word}" for word in words))
    given = {"a": 1, "b": [0.5, None], "c": "007", "d": "1", "e": "x=y", "f": "NaN", "g": ""}
    assert lines("out.txt") == [repr(given | {"h": "1e999", "i": "é $HOME"})]


def test_parameters_and_the_files_that_they_name_are_part_of_the_identity():
    rows(1), write("w.py", SHOW), write("weights", "1")
    cli("run -i in.txt --python w.py:f --param k=2 --param path=weights")
    params = {"path": Path("weights"), "k": np.int64(2)}
    assert gpushard.run(python="w.py:f", params=params)["state"] == "done"
    assert "--param was" in cli("run --param k=3 --param path=weights", status=2)
    assert "'--param=path=\"weights\"'" in call("submit --dry-run --tasks 1").stdout
    write("weights", "2")
    assert "weights differs" in cli("run", status=2)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--param k", "NAME=VALUE"),
        ("--param 1k=2", "cannot be the name"),
        ("--param k=1 --param k=2", "twice"),
        ("--param k=1", "does not suit f(b)"),
    ],
)
def test_bad_parameters(words, message):
    rows()
    assert message in cli(f"run -i in.txt {words}", *python("b"), status=2)


class Repeat:
    def __init__(self, times=2):
        self.times = times

    def __call__(self, batch):
        return [line * self.times for line in batch]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("worker", "params"),
    [
        (lambda batch, times: [line * times for line in batch], {"times": 3}),
        (partial(lambda times, batch: [line * times for line in batch], 3), None),
        (Repeat, {"times": 3}),
        (Repeat(3), None),
        (Repeat(3).__call__, None),
    ],
)
def test_any_callable_is_a_worker_and_the_command_line_resumes_it(worker, params):
    data = rows(4)
    status = gpushard.run(input="in.txt", python=worker, params=params)
    assert status == gpushard.status() and status["records_out"] == 4
    cli("run --restart -o out.txt")
    assert lines("out.txt") == [line * 3 for line in data.split()]


@pytest.mark.slow
def test_the_same_cell_resumes_in_a_new_process_and_an_edit_is_noticed():
    rows(2)

    def run(cell, seed):
        call = "\nimport gpushard; gpushard.run(input='in.txt', python=Scorer())"
        environment = {"PYTHONHASHSEED": str(seed), "CUDA_VISIBLE_DEVICES": ""}
        words = [sys.executable, write(f"cell{seed}.py", cell + call)]
        return subprocess.run(words, env=environment, capture_output=True, text=True).stderr

    assert "Done" in run(CELL, 1)
    assert "Nothing to run" in run("\n\n# moved down\n" + CELL, 2)
    assert "what it captures was" in run(CELL.replace("5.0", "6.0"), 3)


@pytest.mark.parametrize(
    "edit",
    [
        ('"c"', '"e"'),
        ("= 2", "= 2.0"),
        ("FAST = 1", "FAST = 2"),
        ('"q"', '"s"'),
        ('e("r', 'e("o'),
        (".sum()", ".max()"),
    ],
)
def test_a_change_anywhere_in_what_a_worker_uses_changes_its_digest(edit):
    def digest(cell):
        exec(cell, names := {"__name__": "__main__"})
        return Fingerprint(names["Scorer"]()).digest

    assert digest(CELL) == digest(CELL) != digest(CELL.replace(*edit))


@pytest.mark.torch
def test_a_captured_network_goes_by_its_weights():
    import torch

    def digest(seed):
        torch.manual_seed(seed)
        network = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2))
        return Fingerprint(lambda batch: network(batch)).digest

    assert digest(0) == digest(0) != digest(1)


@pytest.mark.slow
def test_a_module_of_the_users_that_the_function_calls_is_watched(monkeypatch):
    rows(), write("lib/own_helper.py", "def up(line): return line.upper()\n")
    monkeypatch.syspath_prepend("lib")
    import own_helper

    gpushard.run(input="in.txt", python=lambda batch: list(map(own_helper.up, batch)))
    write("lib/own_helper.py", "def up(line): return line\n")
    assert "own_helper.py differs" in cli("run", status=2)


@pytest.mark.slow
def test_what_cannot_be_sent_is_refused():
    rows()
    lock = threading.Lock()
    with pytest.raises(gpushard.Error, match="cannot be sent"):
        gpushard.run(input="in.txt", python=lambda batch: lock)
    with pytest.raises(gpushard.Error, match="a value that JSON can hold"):
        gpushard.run(input="in.txt", python=Repeat, params={"times": {1: 2}})


@pytest.mark.parametrize("locking", [None, True, False])
def test_a_worker_may_open_its_own_hdf5_input(locking):
    with h5py.File("in.h5", "w") as file:
        file["x"], file.attrs["scale"] = np.arange(9), 2

    def scaled(batch):
        with h5py.File("in.h5", locking=locking) as file:
            return batch * file.attrs["scale"]

    gpushard.run(input="in.h5", output="out.npy", python=scaled, shards=1, batch_size=1)
    assert np.load("out.npy").tolist() == list(range(0, 18, 2))


SETTINGS = """
import dataclasses, typing
OFFSET = 0
TABLE = {"sign": 1}
_cache = {}
class Scorer:
    factor = 1
    def __call__(self, batch):
        _cache["seen"] = id(batch)
        return [TABLE["sign"] * self.factor * int(x) + OFFSET for x in batch]
class Pair(typing.NamedTuple):
    first: int = 0
@dataclasses.dataclass(slots=True)
class Slotted:
    first: int = 0
"""


def from_script(code):
    """What a script's `worker` makes of the number 2, or else its error."""
    if not Path("in.txt").exists():
        write("in.txt", "2\n")
    run = "gpushard.run(python=worker, input='in.txt', output='out.txt', cpu=1)"
    write("script.py", f"import gpushard\n{code}\n{run}")
    done = subprocess.run([sys.executable, "-B", "script.py"], capture_output=True, text=True)
    return done.stderr if done.returncode else lines("out.txt")


@pytest.mark.slow
def test_constants_that_were_set_on_a_module_reach_the_worker():
    write("settings.py", SETTINGS)
    code = "import settings as s\ns.OFFSET, s.Scorer.factor, s.TABLE['sign'] = 100, 7, -1\n"
    code += "worker = s.Scorer()\nworker(['1'])"
    assert from_script(code) == from_script(code) == ["86"]
    assert "ChangedError" in from_script(code.replace("100", "101"))


@pytest.mark.slow
@pytest.mark.parametrize(
    "code",
    [
        "def worker(b):\n    from k import K\n    return [K]",
        "import pathlib\npath = pathlib.Path('k.py')\nworker = lambda b: [path.read_text()[-1]]",
    ],
    ids=["imported within it", "read by it"],
)
def test_the_files_that_a_function_uses_are_watched(code):
    write("k.py", "K = 1")
    assert from_script(code) == ["1"]
    write("k.py", "K = 5")
    assert "k.py differs" in from_script(code)


@pytest.mark.slow
@pytest.mark.parametrize("holder", ["'k'", "{'k'}", "[*(f'id{n}.5' for n in range(300)), 'k']"])
def test_a_captured_file_is_watched_whatever_holds_its_name(holder):
    code = f"held = {holder}\nworker = lambda b: [open(max(held)).read()]"
    write("k", "1")
    assert from_script(code) == ["1"]
    write("k", "5")
    assert "k differs" in from_script(code)


@pytest.mark.slow
def test_module_values_that_cannot_be_carried_are_named():
    rows(1)
    write(
        "config.py",
        "import logging\nSEED = 1\nSCALE = 2 * 5\nKEPT = [3 * 2, logging.getLogger()]\n",
    )
    code = "import config, gpushard\nconfig.SEED = config.SCALE = 7\n"
    code += "gpushard.run(python=lambda b: [config.SEED], input='in.txt', output='out')"
    said = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert (
        "config.SCALE has a different value in the workers" in said.stderr and read("out") == "7\n"
    )
