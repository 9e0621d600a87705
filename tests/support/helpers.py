"""Run gpushard as a user would, in the test's own directory."""

import io
import json
import os
import re
import resource
import shutil
import signal
import subprocess
import sys
import time
from contextlib import chdir, redirect_stderr, redirect_stdout
from pathlib import Path
from textwrap import dedent
from unittest.mock import patch

import pytest

from gpushard.cli import main
from support.places import GPUSHARD

JOB = Path("gpushard-job")
TRACEBACK = re.compile(r"(?<!  \| )Traceback")  # but for a quote from a worker's log
#: The seconds after which a test gives up waiting. Even a busy machine needs less.
PATIENCE = 600
_PATCH = "patch"

started = []  # processes for conftest to end after each test


def start(line, *words, **options):
    """`line` is split at spaces; `words` follow as they are."""
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, **options}
    started.append(subprocess.Popen([*GPUSHARD, *line.split(), *map(str, words)], **options))
    return started[-1]


def finish(process, status=0):
    stdout, stderr = process.communicate(timeout=PATIENCE)
    assert process.returncode == status, stderr
    assert not TRACEBACK.search(stderr)
    return subprocess.CompletedProcess(process.args, process.returncode, stdout, stderr)


def call(line, *words, status=0):
    """The command line in this process, which is quicker. A `status` of None accepts any."""
    stdout, stderr = (
        io.TextIOWrapper(io.BytesIO(), "utf-8", "surrogateescape", write_through=True),
        io.StringIO(),
    )
    with (
        patch.object(sys, "argv", ["gpushard", *line.split(), *map(str, words)]),
        patch.object(signal, "signal"),
        redirect_stdout(stdout),
        redirect_stderr(stderr),
        pytest.raises(SystemExit) as ended,
    ):
        main()
    exit_status = ended.value.code or 0
    assert status in (None, exit_status), stderr.getvalue()
    assert not TRACEBACK.search(stderr.getvalue())
    printed = stdout.buffer.getvalue().decode(errors="surrogateescape")
    return subprocess.CompletedProcess(line, exit_status, printed, stderr.getvalue())


def cli(line, *words, status=0, cwd=".", env=(), **options):
    """Returns the messages. It takes a process of its own for Popen's options or `patch_python`."""
    with chdir(cwd), patch.dict(os.environ, env):
        if options or os.environ.get("PYTHONPATH", "").endswith(_PATCH):
            return finish(start(line, *words, **options), status).stderr
        return call(line, *words, status=status).stderr


def job_status():
    return json.loads(call("status --json").stdout)


def write(name, content):
    path = Path(name)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else dedent(content).encode())
    return path


def read(name):
    return Path(name).read_bytes().decode()


def tree(folder):
    """The content of each file in a folder, by its path within that folder."""
    files = (path for path in Path(folder).rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): path.read_bytes() for path in sorted(files)}


def rows(count=40, name="in.txt"):
    """Rows of one length, so that the shards are equal."""
    return read(write(name, "".join(f"row{number:05}\n" for number in range(count))))


def sh(script):
    """A command whose script has the shard's number as $1."""
    return "--", "sh", "-c", script, "sh", "{shard}"


def lines(name):
    return read(name).splitlines() if Path(name).exists() else []


def python(expression, name="w.py"):
    """The flags of a worker that returns `expression`, in which the batch is `b`."""
    write(name, f"import numpy as np\ndef f(b):\n    return {expression}\n")
    return "--python", f"{name}:f"


def needs(*programs):
    missing = [name for name in programs if not shutil.which(name)]
    return pytest.mark.skipif(bool(missing), reason=f"{', '.join(missing)} is not installed")


def result_of(shard):
    (found,) = JOB.glob(f"results/*/{shard:06}.*-*")
    return found


def wait_for(condition, seconds=PATIENCE):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "the awaited state never came"
        time.sleep(0.02)


def alive(pid):
    try:
        return read(f"/proc/{pid}/stat").rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


def leftovers(folder="."):
    return [*Path(folder).rglob(".gpushard-tmp-*"), *Path(folder).rglob("*.part")]


def patch_python(monkeypatch, code):
    """Run `code` at the start of every Python process from now on."""
    monkeypatch.setenv(
        "PYTHONPATH", str(write(f"{_PATCH}/sitecustomize.py", code).parent.absolute())
    )


def size_limit(limit):
    return lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit))
