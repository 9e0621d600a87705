"""Finding, checking and measuring GPUs, against a simulated NVML."""

import os
import sys

import pynvml
import pytest
from support import drivers
from support.drivers import FakeCard
from support.helpers import JOB, call, cli, patch_python, rows, sh, write

import gpushard
from gpushard.commands import gpus as command
from gpushard.models.runtimes import runtime_table
from gpushard.runner.gpus import gpu_meter, nvml

RUN = "run -i in.txt --shards 2"
CAT = "--", "cat"


@pytest.fixture(autouse=True)
def data():
    rows()


@pytest.mark.slow
@pytest.mark.parametrize("inherited", [None, "0"])
@pytest.mark.parametrize(
    ("error", "bus", "remedy"),
    [
        (pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH, (), "restart of the host"),
        (pynvml.NVML_ERROR_NO_PERMISSION, (), "access to /dev/nvidia"),
        (pynvml.NVML_ERROR_UNKNOWN, (), "dmesg"),
        (pynvml.NVML_ERROR_DRIVER_NOT_LOADED, [""], "load its driver"),
        (pynvml.NVML_ERROR_LIBRARY_NOT_FOUND, ["nouveau"], "load its driver"),
    ],
)
def test_a_broken_driver_is_an_error(monkeypatch, error, bus, remedy, inherited):
    drivers.install(monkeypatch, error=error, bus=bus)
    if inherited:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", inherited)
    for words in (f"{RUN} -- cat", f"{RUN} --gpus 0 -- cat", "gpus", "gpus --check"):
        assert remedy in cli(words, status=1)
    assert not JOB.exists()
    cli(RUN, "--cpu", 1, *CAT)
    assert "warning" not in cli(RUN, "--restart", *CAT, env={"CUDA_VISIBLE_DEVICES": ""})


@pytest.mark.parametrize(
    ("error", "bus", "warning"),
    [
        (pynvml.NVML_ERROR_LIBRARY_NOT_FOUND, (), None),
        (pynvml.NVML_ERROR_LIBRARY_NOT_FOUND, ["vfio-pci"], None),
        (pynvml.NVML_ERROR_LIBRARY_NOT_FOUND, ["nvidia"], "container"),
        (pynvml.NVML_ERROR_DRIVER_NOT_LOADED, (), "not loaded"),
    ],
)
def test_a_host_without_a_gpu_in_reach_runs_on_the_cpu(monkeypatch, error, bus, warning):
    drivers.install(monkeypatch, error=error, bus=bus)
    said = cli(RUN, *CAT)
    assert "on the CPU" in said and (warning in said if warning else "warning" not in said)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"error": pynvml.NVML_ERROR_GPU_IS_LOST}, "GPU is lost"),
        ({"mode": pynvml.NVML_COMPUTEMODE_PROHIBITED}, "Prohibited"),
        ({"mig": []}, "no instance"),
    ],
)
def test_a_gpu_that_does_not_work_is_named_with_a_way_round(monkeypatch, change, cause):
    found = drivers.cards(3)
    found[1] = FakeCard("GPU-1abc", **change)
    drivers.install(monkeypatch, found)
    said = cli(RUN, *CAT, status=1)
    assert "GPU 1 cannot be used" in said and cause in said and "--gpus 0,2" in said
    assert cause in cli(RUN, "--gpus", 1, *CAT, status=2)
    assert cause in cli(RUN, *CAT, status=1, env={"CUDA_VISIBLE_DEVICES": "1"})
    assert "GPU-2abc" in cli(RUN, "--gpus", "0,2", *CAT)


def test_a_gpu_that_is_withheld_is_someone_elses(monkeypatch):
    found = drivers.cards(2)
    found[0].error = pynvml.NVML_ERROR_NO_PERMISSION
    drivers.install(monkeypatch, found)
    said = cli(RUN, *CAT)
    assert "GPU 0 is left out" in said and "Worker 0: GPU 1" in said
    assert nvml.find(nvml.query_driver().cards, "0").uuid == "GPU-1abc"  # CUDA counts only its own
    found[1].error = pynvml.NVML_ERROR_NO_PERMISSION
    assert "no permission" in cli(RUN, *CAT, status=1)


@pytest.mark.parametrize("value", ["NoDevFiles", ""])
def test_a_schedulers_job_that_was_given_none_gets_a_warning(monkeypatch, value):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", value), monkeypatch.setenv("SLURM_JOB_ID", "7")
    assert "warning: this Slurm job was given no GPU" in cli(RUN, *CAT)
    assert "warning" not in cli(RUN, "--restart", "--cpu", 1, *CAT)


@pytest.mark.parametrize(("value", "warning"), [("all", "names no GPU"), ("5", "no GPU 5")])
def test_an_inherited_list_that_cuda_would_find_empty(monkeypatch, value, warning):
    drivers.install(monkeypatch, drivers.cards(2))
    assert warning in cli(RUN, *CAT, env={"CUDA_VISIBLE_DEVICES": value})


def test_each_mig_instance_gets_a_worker(monkeypatch):
    instances = [FakeCard("MIG-aa"), None, FakeCard("MIG-bb")]
    drivers.install(monkeypatch, [FakeCard("GPU-0abc", mig=instances), FakeCard("GPU-1abc")])

    def entries(wanted=None):
        return [gpu["entry"] for gpu in gpushard.gpus(gpus=wanted)]

    assert entries() == ["MIG-aa", "MIG-bb", "GPU-1abc"]
    assert entries(0) == ["MIG-aa", "MIG-bb"] and entries(1) == ["GPU-1abc"]
    assert "GPU 0 MIG 2, with CUDA_VISIBLE_DEVICES=MIG-bb" in cli(RUN, "--gpus", "MIG-b", *CAT)
    assert "only one MIG" in cli(f"{RUN} --gpus 0 --gpus-per-worker 2", *CAT, status=2)


def test_another_process_on_a_chosen_gpu_gets_a_warning(monkeypatch):
    found = drivers.cards(2)
    found[1].holders = {os.getppid(): 3 * 10**9, 4_000_000: None}
    drivers.install(monkeypatch, found)
    warning = f"GPU 1 is already in use, by process {os.getppid()} with 3.0 GB, process 4000000."
    assert warning in cli(RUN, *CAT)
    assert warning in cli(RUN, *CAT, env={"CUDA_VISIBLE_DEVICES": "1"})
    assert "warning" not in cli(RUN, "--gpus", 0, *CAT)


def test_a_number_is_not_guessed_among_cards_that_differ(monkeypatch):
    drivers.install(monkeypatch, [FakeCard("GPU-slow", "T4"), FakeCard("GPU-fast", "A100")])
    assert nvml.find(nvml.query_driver().cards, "0") is None
    monkeypatch.setenv("CUDA_DEVICE_ORDER", "PCI_BUS_ID")
    assert nvml.find(nvml.query_driver().cards, "0").name == "T4"


@pytest.mark.processes
def test_the_summary_has_what_nvml_can_tell_of_each_gpu(monkeypatch):
    monkeypatch.setattr(gpu_meter, "_INTERVAL_SECONDS", 0.01)
    found = [FakeCard("GPU-a", busy=30), FakeCard("GPU-b", busy=90, used=None)]
    drivers.install(monkeypatch, [*found, FakeCard("GPU-c", mig=[FakeCard("MIG-c", used=2e9)])])
    script = "touch $1.at; until [ $(ls *.at | wc -l) = 3 ]; do sleep .02; done; sleep .3; cat"
    said = cli("run -i in.txt --shards 3", *sh(script))
    # Advice may follow the table, depending on the times that were measured.
    summary = said[said.index("\ndevice ") + 1 :]
    header, *table = (" ".join(line.split()) for line in summary.splitlines()[:4])
    assert header.endswith("utilisation peak memory")
    ends = "30% 1.0 GB of 16.0 GB", "90% -", "- 2.0 GB of 16.0 GB"
    assert len(table) == 3 and all(map(str.endswith, table, ends)), said


# A simulated CUDA build of ONNX Runtime, which has no code for one card and crashes on another.
CUDA_BUILD = """
    import os, sys
    if "gpushard.models.runtimes.check" in sys.orig_argv:
        import onnxruntime as ort
        real, card = ort.InferenceSession, os.environ["CUDA_VISIBLE_DEVICES"]
        class Session(real):
            def __init__(self, model, options, providers, **more):
                assert providers[0] == ("CUDAExecutionProvider", {"use_tf32": 0})
                super().__init__(model, options, providers[1:], **more)
            def get_providers(self):
                return ["CUDAExecutionProvider"] * (card != "GPU-3abc") + ["CPUExecutionProvider"]
            def run(self, *given):
                if card == "GPU-1abc":
                    raise RuntimeError("no kernel image is available for execution on the device")
                if card == "GPU-2abc":
                    print("Could not load library libcudnn_cnn.so.9", flush=True)
                    os.abort()
                return super().run(*given)
        ort.InferenceSession, ort.preload_dlls = Session, lambda: None
        ort.get_available_providers = lambda: ["CUDAExecutionProvider", "CPUExecutionProvider"]
"""


@pytest.mark.slow
def test_the_check_gives_each_card_a_verdict(monkeypatch):
    found = drivers.cards(5)
    found[4].error = pynvml.NVML_ERROR_GPU_IS_LOST
    drivers.install(monkeypatch, found)
    monkeypatch.setattr(command, "RUNTIMES", [runtime_table.ONNX])
    monkeypatch.setenv("LD_LIBRARY_PATH", str(write("cuda/libcudnn.so.8", "").parent.absolute()))
    patch_python(monkeypatch, CUDA_BUILD)
    done = call("gpus --check", status=1)
    _, works, old, crashes, falls_back, lost = f"\n{done.stdout}".split("\nGPU ")
    assert works == "0, Simulated, 16.0 GB: works\n  onnx: works"
    assert "unusable" in old and "no kernel image" in old and "no code for this GPU" in old
    assert "SIGABRT" in crashes and "libcudnn_cnn" in crashes and "module load cuda" in crashes
    assert "sees no GPU" in falls_back and "GPU is lost" in lost
    assert "GPU 1, GPU 2, GPU 3, GPU 4 cannot be used" in done.stderr
    call("gpus --check --gpus 0")


@pytest.mark.slow
def test_with_no_gpu_the_check_tries_the_cpu(monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorflow", None)
    monkeypatch.setitem(sys.modules, "torch", None)
    assert call("gpus --check").stdout.endswith("On the CPU:\n  onnx: works\n")
