"""`gpus`: show the GPUs that this process was given, and which of them a run would use."""

from gpushard.base import console
from gpushard.runner import devices


def show(wanted: str | None) -> None:
    offered = devices.offer()
    print(f"On offer: {console.count(len(offered.gpus), 'GPU')}, by {offered.origin}.")
    for number, gpu in enumerate(offered.gpus):
        print(f"  --gpus {number}: {gpu.entry} {gpu.description}".rstrip())
    chosen = ", ".join(gpu.entry for gpu in devices.select(offered, wanted))
    print(f"`run{f' --gpus {wanted}' if wanted else ''}` would use {chosen or 'the CPU'}.")
