import gc
import os
import shutil
import subprocess
import sys
import tempfile
from importlib.util import find_spec

import pytest
from filelock import FileLock

# Some environments forbid bytecode files. Every process would then compile all that it imports.
sys.dont_write_bytecode = False
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)

# With the runtimes imported, the usual threshold spends much time on collections that free nothing.
gc.set_threshold(50_000)

# On import, NumPy starts a thread for each core, and those threads spin for a while.
os.environ["OPENBLAS_NUM_THREADS"] = "1"

# Hugging Face's libraries must neither download nor report anything.
os.environ.update(HF_HUB_OFFLINE="1", HF_DATASETS_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1")

# The tests sync and delete very many small files, which is much quicker in memory.
MEMORY = "/dev/shm"
if os.access(MEMORY, os.W_OK) and not os.statvfs(MEMORY).f_flag & os.ST_NOEXEC:
    roomy = shutil.disk_usage(MEMORY).free > 8e9
    os.environ.setdefault("PYTEST_DEBUG_TEMPROOT", MEMORY if roomy else tempfile.gettempdir())

pytest.register_assert_rewrite("support")
from support import helpers, inline, s3  # noqa: E402
from support.deepsignal import NAME  # noqa: E402
from support.places import MAKE_CHECKPOINT, PUBLIC  # noqa: E402

from gpushard.base import console  # noqa: E402
from gpushard.base.remote import stores  # noqa: E402

# Otherwise pytest's own logging handlers would take the messages of the Python API.
console.use_standard_error()

FOREIGN = ("CUDA_", "SLURM_", "PBS_", "LSB_", "SGE_", "GPUSHARD_", "OMP_", "TF_NUM_")
FOREIGN += ("HIP_", "ROCR_", "SBATCH_", "HDF5_USE_", "AWS_", "FSSPEC_")
SLOW = ("cluster", "tensorflow", "torch")


def pytest_collection_modifyitems(items):
    # The slow tests go first, so that none is left running alone at the end.
    items.sort(key=lambda item: [not item.get_closest_marker(name) for name in SLOW])
    absent = pytest.mark.skip(reason=f"there are no public data in {PUBLIC} (GPUSHARD_TEST_DATA)")
    for item in items:
        if item.get_closest_marker("public_data") and not PUBLIC.is_dir():
            item.add_marker(absent)
        if item.get_closest_marker("torch") and not find_spec("torch"):
            item.add_marker(pytest.mark.skip(reason="PyTorch is not installed (the torch extra)"))


def pytest_sessionfinish():
    # pytest and Python both collect garbage as they exit, which is slow with the runtimes imported.
    gc.freeze()


@pytest.fixture(autouse=True)
def own_directory(request, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "tmp").mkdir()
    monkeypatch.setenv("TMPDIR", str(tmp_path / "tmp"))
    monkeypatch.setattr(tempfile, "tempdir", None)  # it remembers the last test's
    for name in list(os.environ):
        if name.startswith(FOREIGN):
            monkeypatch.delenv(name)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    # Even a test without a server must not reach a real store. Nothing listens on port 1.
    for name, value in s3.client_environment("http://127.0.0.1:1").items():
        monkeypatch.setenv(name, value)
    stores.disconnect()
    is_of_models = {"models", "training"}.intersection(request.path.parts)
    if is_of_models or request.node.get_closest_marker("tensorflow"):
        # Otherwise a runtime's idle threads would spin, and slow down the other tests.
        for name in ("OMP_NUM_THREADS", "TF_NUM_INTRAOP_THREADS", "TF_NUM_INTEROP_THREADS"):
            monkeypatch.setenv(name, "1")
    yield
    while helpers.started:
        with helpers.started.pop() as process:
            process.kill()


@pytest.fixture(autouse=True)
def inline_workers(request, monkeypatch):
    """Workers are processes only where that is the point."""
    if "end_to_end" not in request.path.parts and not request.node.get_closest_marker("processes"):
        inline.install(monkeypatch)


@pytest.fixture
def inline_trainer(monkeypatch):
    inline.install_trainer(monkeypatch)


@pytest.fixture
def two_gpus(monkeypatch):
    """Simulated: only the variable says that they exist."""
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1")


@pytest.fixture(scope="session")
def s3_server(tmp_path_factory):
    if not s3.WEED:
        pytest.skip("SeaweedFS is not installed (see docs/development.md)")
    server = s3.Server(tmp_path_factory.mktemp("s3")).start()
    yield server
    server.kill()


@pytest.fixture
def bucket(s3_server, monkeypatch):
    """An empty folder in the S3 server, which gpushard is set up to reach."""
    for name, value in s3.client_environment(s3_server.endpoint).items():
        monkeypatch.setenv(name, value)
    return s3.Bucket(s3_server)


@pytest.fixture(scope="session")
def make_once(tmp_path_factory):
    """Run Python in a new folder, once for all of pytest's processes, and give that folder."""
    base = tmp_path_factory.getbasetemp()
    base = base.parent if "PYTEST_XDIST_WORKER" in os.environ else base

    def make(name, *words):
        with FileLock(base / f"{name}.lock"):
            if not (base / name).exists():
                draft = tmp_path_factory.mktemp(name)
                subprocess.run([sys.executable, *words], cwd=draft, check=True, capture_output=True)
                draft.rename(base / name)
        return base / name

    return make


@pytest.fixture(scope="session")
def checkpoints(make_once):
    """A folder with a folder for each untrained deepsignal checkpoint that the tests use."""
    wanted = [f"small/{NAME} --signals 100", "nan/ckpt --signals 100 --nan"]
    if PUBLIC.is_dir():
        wanted += [f"no_{n}/ckpt --signals 120 --no-{n}" for n in ("base", "rnn", "cnn")]
        wanted += ["full/ckpt"]
    script = "import runpy, sys; main = runpy.run_path(sys.argv[1])['main']\n"
    script += "for words in sys.argv[2:]: main(words.split())"
    return make_once("checkpoints", "-c", script, MAKE_CHECKPOINT, *wanted)


@pytest.fixture(scope="session")
def model(checkpoints):
    return checkpoints / "small" / NAME
