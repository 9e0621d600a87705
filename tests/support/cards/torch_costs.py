"""Count the kernels that PyTorch would launch on a GPU, and their memory traffic, on the CPU.

Each operation that is not a view counts as one kernel, which reads each input and writes each
output once. The exceptions below follow PyTorch's CUDA code.
"""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

_ALLOCATIONS = ("empty", "empty_like", "new_empty", "_unsafe_view")


def _bytes_of(values):
    """Overlapping windows count once, because a kernel finds their values in its cache."""
    total = 0
    for tensor in tree_leaves(values):
        if isinstance(tensor, torch.Tensor):
            size = tensor.numel() * tensor.element_size()
            total += min(size, tensor.untyped_storage().nbytes())
    return total


class Costs(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.launches = 0
        self.traffic_bytes = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        result = function(*args, **kwargs)
        name = function.overloadpacket.__name__
        if function.is_view or name in _ALLOCATIONS:
            return result
        inputs = [args, {key: value for key, value in kwargs.items() if key != "out"}]
        self._add(_bytes_of(inputs) + _bytes_of(result))
        if name == "convolution" and args[2] is not None:  # A second kernel adds the bias.
            self._add(2 * _bytes_of(result))
        if name == "constant_pad_nd":  # A first kernel fills the result.
            self._add(_bytes_of(result))
        return result

    def _add(self, size):
        self.launches += 1
        self.traffic_bytes += size


def count(function, x):
    """Return the costs of one call, after a first call has put the weights in place."""
    with torch.no_grad():
        function(x)
        with Costs() as costs:
            function(x)
    return costs
