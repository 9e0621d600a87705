"""The kernels and the memory traffic of deepsignal's signal branch on a GPU, counted on the CPU.

tests/support/cards/torch_costs.py has the rules of the count. It is a count, and not a timing.
"""

from functools import partial

import torch
from common import report, seeded_model, workspace
from support.cards import torch_costs

from gpushard.models.deepsignal import folded, network
from gpushard.models.deepsignal.torch_blocks import SignalBranch
from gpushard.models.runtimes.torch import TorchOperations

ROWS = 1024

if __name__ == "__main__":
    with workspace() as folder:
        seeded_model(folder / "model.npz")
        weights = folded.load(folder / "model.npz")
        signals = torch.randn(ROWS, 360)
        branch = partial(network.signal_branch, weights, TorchOperations(torch.float32))
        plain = torch_costs.count(branch, signals)
        fused = torch_costs.count(SignalBranch(weights, torch.float32), signals)
        for name, costs in (("plain", plain), ("fused", fused)):
            print(
                f"{name}: {costs.launches} launches, {costs.traffic_bytes / ROWS / 1e6:.1f} MB a "
                "row"
            )
        report("launches, fused over plain", fused.launches / plain.launches, most=0.667)
        report("traffic, fused over plain", fused.traffic_bytes / plain.traffic_bytes, most=0.667)
