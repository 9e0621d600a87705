"""deepsignal's network as its checkpoint has it, in PyTorch, with a parser that calls float().

It is the baseline of gpu.py, and in float64 its reference. Nothing is folded: each batch norm, the
embedding, the average-pool and both dense layers are computed, and the LSTM goes step by step.
"""

import queue
import threading

import torch
from support.make_checkpoint import BRANCHES
from torch.nn import functional

BATCH = 512  # deepsignal's default


class Unfolded:
    def __init__(self, variables, device, dtype):
        self.device, self.dtype = device, dtype
        self.v = {name: torch.tensor(value).to(device, dtype) for name, value in variables.items()}
        for name, value in self.v.items():
            if value.ndim == 4:
                self.v[name] = value.permute(3, 2, 0, 1).contiguous()

    def calls(self, lines):
        """The probability of methylation in each row. One thread parses, ahead of the network."""
        parsed = queue.Queue(4)
        starts = range(0, len(lines), BATCH)

        def read():
            for at in starts:
                parsed.put(list(zip(*map(parse, lines[at : at + BATCH]), strict=True)))

        threading.Thread(target=read, daemon=True).start()
        return [value for _ in starts for value in self.forward(*parsed.get()).tolist()]

    @torch.inference_mode()
    def forward(self, bases, *numbers):
        *events, signals = (torch.tensor(a, dtype=self.dtype).to(self.device) for a in numbers)
        embedded = self.v["modelembedding"][torch.tensor(bases).to(self.device)]
        steps = torch.cat([embedded, torch.stack(events, 2)], 2).unbind(1)
        parts = self.lstm("fw", steps), self.lstm("bw", steps[::-1]), self.convolutions(signals)
        scores = (torch.cat(parts, 1) @ self.v["dense/kernel"] @ self.v["dense_1/kernel"]).sigmoid()
        return scores[:, 1] / scores.sum(1)

    def lstm(self, direction, steps):
        for layer in range(3):
            scope = f"modelem/{direction}/multi_rnn_cell/cell_{layer}/lstm_cell/"
            cell = output = steps[0].new_zeros(len(steps[0]), 256)
            outputs = []
            for step in steps:
                gates = torch.cat([step, output], 1) @ self.v[scope + "kernel"]
                admit, candidate, keep, emit = (gates + self.v[scope + "bias"]).chunk(4, 1)
                cell = (keep + 1).sigmoid() * cell + admit.sigmoid() * candidate.tanh()
                outputs.append(output := emit.sigmoid() * cell.tanh())
            steps = outputs
        return steps[-1]

    def convolutions(self, signals):
        x = pool(self.layer(signals[:, None, None], "modelsignalmconv_layer1", stride=2).relu(), 2)
        for number in (2, 3):
            x = self.layer(x, f"modelsignalmconv_layer{number}").relu()
        for block in range(1, 12):
            branches = []
            for branch, layers in BRANCHES:
                scope = f"modelsignalmincp_layer{block}/modelsignalm{block}{branch}"
                y, stem = pool(x, 1) if "pooling" in branch else x, None
                for conv, norm, *_ in layers:
                    if "stem" in conv:
                        stem = self.layer(x, scope, conv, norm)
                    else:
                        y = self.layer(y, scope, conv, norm)
                        y = (y + stem if conv.startswith("conv2e") else y).relu()
                branches.append(y)
            x = torch.cat(branches, 1)
            x = pool(x, 2) if block in (3, 8) else x
        x = functional.avg_pool2d(x, (1, 7), 1, (0, 3), count_include_pad=False)
        return x.permute(0, 2, 3, 1).flatten(1)

    def layer(self, x, scope, conv="conv", norm="bn", stride=1):
        kernel = self.v[f"{scope}/{conv}/kernel"]
        x, margin = padded(x, kernel.shape[-1], stride, 0)
        x = functional.conv2d(x, kernel, None, (1, stride), (0, margin))
        parts = ("moving_mean", "moving_variance", "gamma", "beta")
        return functional.batch_norm(x, *(self.v[f"{scope}/{norm}/{p}"] for p in parts), eps=1e-3)


def parse(line):
    cells = line.split("\t")
    numbers = ([float(word) for word in cell.split(",")] for cell in cells[7:11])
    return ["ACGTN".index(base) for base in cells[6]], *numbers


def padded(x, width, stride, value):
    total = (x.shape[-1] - 1) // stride * stride + width - x.shape[-1]
    return functional.pad(x, (0, 1), value=value) if total % 2 else x, total // 2


def pool(x, stride):
    x, margin = padded(x, 3, stride, -torch.inf)
    return functional.max_pool2d(x, (1, 3), (1, stride), (0, margin))
