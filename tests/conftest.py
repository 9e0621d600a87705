import os

import pytest

pytest.register_assert_rewrite("helpers")

import helpers  # noqa: E402

FOREIGN = ("CUDA_", "SLURM_", "PBS_", "LSB_", "SGE_", "GPUSHARD_", "OMP_", "TF_NUM_")


@pytest.fixture(autouse=True)
def own_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "tmp").mkdir()
    monkeypatch.setenv("TMPDIR", str(tmp_path / "tmp"))
    for name in list(os.environ):
        if name.startswith(FOREIGN):
            monkeypatch.delenv(name)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    yield
    while helpers.started:
        with helpers.started.pop() as process:
            process.kill()


@pytest.fixture
def two_gpus(monkeypatch):
    """Simulated: only the variable says that they exist."""
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1")
