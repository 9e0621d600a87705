"""What the runtimes do only on a GPU, as far as a CPU can show it; and their errors' words."""

import tomllib
from functools import partial

import numpy as np
import pytest
from numpy.testing import assert_allclose
from support.helpers import cli, read, rows, sh, write
from support.places import ROOT

from gpushard.models.runtimes import faults
from gpushard.models.runtimes.operations import Lstm


@pytest.mark.parametrize(
    "message",
    [
        "cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED",
        "cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_HOST_ALLOCATION_FAILED",
        "Failed to allocate memory for requested buffer of size 4831838208",
        "Failed copying input tensor in order to run Cast: Dst tensor is not initialized.",
        "Failed to call DoRnnForward with model config: [rnn_mode, rnn_input_mode]",
        "DefaultCPUAllocator: can't allocate memory: you tried to allocate 4000000000000 bytes.",
        "GET was unable to find an engine to execute this computation",
        "Unable to find a valid cuDNN algorithm to run convolution",
    ],
)
def test_each_way_of_saying_out_of_memory_halves_the_batch(message):
    data = rows()
    write("w.py", f"def f(b):\n if len(b) > 10: raise RuntimeError({message!r})\n return b")
    said = cli("run -i in.txt -o out.txt --shards 1 --retries 0 --python w.py:f")
    assert "halved to 10" in said and read("out.txt") == data


def test_onnx_runtimes_own_failure_to_allocate_is_recognised():
    from onnx import TensorProto, helper

    from gpushard.models.runtimes import onnx

    graph = helper.make_graph(
        [helper.make_node("ConstantOfShape", ["shape"], ["y"])],
        "large",
        [helper.make_tensor_value_info("shape", TensorProto.INT64, [1])],
        [helper.make_tensor_value_info("y", TensorProto.FLOAT, None)],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    with pytest.raises(Exception, match="llocat") as raised:
        onnx.open_session(model.SerializeToString(), None).run(None, {"shape": np.array([1 << 50])})
    assert faults.is_out_of_memory(str(raised.value))


@pytest.mark.torch
def test_pytorchs_own_failure_to_allocate_is_recognised():
    import torch

    with pytest.raises(RuntimeError) as raised:
        torch.empty(1 << 50)
    assert faults.is_out_of_memory(str(raised.value))


def test_a_failed_run_gives_the_remedy_for_a_librarys_error():
    rows()
    said = cli("run -i in.txt", *sh("echo CUDA_ERROR_INVALID_PTX >&2; exit 1"), status=1)
    assert "no code for this GPU" in said


def test_the_cuda_extra_has_a_cudnn_for_the_v100():
    extras = tomllib.loads(read(ROOT / "pyproject.toml"))["project"]["optional-dependencies"]
    assert "nvidia-cudnn-cu12==9.10.2.21" in extras["cuda"]


@pytest.mark.tensorflow
@pytest.mark.parametrize("reverse", [False, True])
def test_tensorflows_fused_lstm_is_given_the_same_weights_as_the_unrolled(reverse):
    from gpushard.models.runtimes.tensorflow import TensorFlowOperations, tf

    def noise(*shape):
        return random.normal(size=shape).astype("f4")

    random = np.random.default_rng(0)
    layers = [Lstm(f"l{n}", noise(n, 16), noise(4, 16), noise(16)) for n in (3, 4)]
    steps, found = noise(5, 7, 3), []
    for fused in (False, True):
        operations = TensorFlowOperations(tf.float32, fused=fused)
        stack = partial(operations.lstm, layers=layers, reverse=reverse)
        found.append(tf.function(lambda x, stack=stack: stack(x), autograph=False)(steps))
    assert_allclose(*found, atol=1e-5)
