"""Advise the user on what would make a run faster, given how its devices spent their time."""

from collections.abc import Mapping

from gpushard.runner.gpus.devices import CPU
from gpushard.runner.progress.usage import Activities, Usage

#: An activity dominates a run if the activity takes more than this fraction of the time.
_DOMINANT_FRACTION = 0.6
#: A run gets no advice if its workers were active for less than this time each.
MIN_SECONDS_FOR_ADVICE = 2.0
#: More preparers are advised if the workers wait for them for this fraction of the time.
_PREPARING_FRACTION = 0.1
#: From this utilisation upwards, a GPU counts as fully used.
FULL_UTILISATION = 0.8
#: Above this fraction of a GPU's memory, there is no room for twice the work.
_MAX_MEMORY_FOR_DOUBLING = 0.45
#: The fewest measurements of a GPU's utilisation on which advice is based.
_MIN_MEASUREMENTS = 8


def suggest(usages: Mapping[str, Usage], *, stays_loaded: bool, could_prepare: bool) -> str | None:
    """Return advice on how to make the run faster, or None if there is nothing to suggest."""
    seconds_by_activity = zip(*(usage.seconds for usage in usages.values()), strict=True)
    totals = Activities(*map(sum, seconds_by_activity))
    most = _DOMINANT_FRACTION * sum(totals)
    worker_count = sum(len(usage.workers) for usage in usages.values())
    if not is_long_enough(totals, worker_count):
        return None
    if totals.starting > most:
        return _starting_advice(usages, worker_count, stays_loaded=stays_loaded)
    if totals.storing > most:
        return "Most of the time went to storing results: try a larger --shard-size."
    if totals.preparing and (suggestion := on_feeding(totals)):
        return suggestion
    mostly_computing = totals.computing > most
    measured = {
        name: usage
        for name, usage in usages.items()
        if usage.utilisation_count >= _MIN_MEASUREMENTS
    }
    if measured:
        blames_python = could_prepare and mostly_computing
        return _gpu_advice(measured, stays_loaded=stays_loaded, blames_python=blames_python)
    on_cpu = CPU in usages
    workers_flag = "--cpu" if on_cpu else "--workers-per-gpu"
    if totals.waiting > most:
        disk = "" if stays_loaded else ", or a faster disk for --scratch"
        return f"Most of the time went to waiting for input: try a higher {workers_flag}{disk}."
    if mostly_computing and on_cpu:
        return "Most of the time went to computing, on the CPU: a GPU (--gpus) may be faster."
    if mostly_computing and could_prepare:
        return (
            "Most of the time went to the worker's own code. If a GPU was not kept busy, move any "
            "decoding or tokenising to --prepare, or raise --batch-size."
        )
    if mostly_computing:
        flag = "--batch-size" if stays_loaded else workers_flag
        return f"Most of the time went to computing. If a GPU was not kept busy, raise {flag}."
    return None


def is_long_enough(totals: Activities, worker_count: int) -> bool:
    """Return whether the workers have been active for long enough to base advice on."""
    return sum(totals) >= MIN_SECONDS_FOR_ADVICE * worker_count


def on_feeding(totals: Activities) -> str | None:
    """Return advice if the workers have waited much for their preparers or for their input."""
    if totals.preparing > _PREPARING_FRACTION * (sum(totals) - totals.starting):
        return (
            f"The workers waited for their preparers {totals.preparing / sum(totals):.0%} of the "
            "time. Give the job more cores (with `submit`, --cpus). If the preparers mostly wait "
            "for a disk or a network, raise --prepare-workers."
        )
    if totals.waiting > _DOMINANT_FRACTION * sum(totals):
        return "Most of the time went to waiting for input: try more workers, or a faster disk."
    return None


def _starting_advice(
    usages: Mapping[str, Usage], worker_count: int, *, stays_loaded: bool
) -> str | None:
    """Return advice for a run that spent most of its time on starting workers."""
    if not stays_loaded:
        used_spans = any(usage.shards > usage.attempts for usage in usages.values())
        remedy = "--python" if used_spans else "--shards-per-start auto, or --python"
        return f"Most of the time went to starting: use {remedy} to load once."
    if worker_count == 1:
        return None
    remedy = "a lower --cpu" if CPU in usages else "fewer --gpus"
    return f"Most of the time went to starting: for a job this short, {remedy} would be enough."


def _gpu_advice(
    measured: Mapping[str, Usage], *, stays_loaded: bool, blames_python: bool
) -> str | None:
    """Return advice from NVML's figures, given the devices that have enough measurements.

    `blames_python` says that most of the time went to a Python worker that has no preparer.
    """
    idle = [name for name, usage in measured.items() if usage.shards and not usage.utilisation_sum]
    if idle:
        return (
            f"warning: {', '.join(sorted(idle))} showed no work at all, so the worker may be "
            "computing on the CPU. Check the worker's own settings, and run `gpushard gpus "
            "--check`."
        )
    usages = measured.values()
    utilisation = sum(usage.utilisation or 0 for usage in usages) / len(usages)
    finding = f"The GPUs were busy {utilisation:.0%} of the time"
    if utilisation >= FULL_UTILISATION:
        return f"{finding}, so only more GPUs or a cheaper model would be much faster."
    if blames_python:
        return (
            f"{finding}, while the worker's code ran for most of it. Move any decoding or "
            "tokenising to --prepare. If there is none, try a higher --batch-size."
        )
    if any(_lacks_memory_for_doubling(usage) for usage in usages):
        return f"{finding}, but have no memory for twice the work. Try more cores or a faster disk."
    flags = []
    if not any(usage.crowded for usage in usages):
        flags.append("--workers-per-gpu")
    if stays_loaded:
        flags.append("--batch-size")
    if not flags:
        return None
    return f"{finding}, with memory to spare: try a higher {' or '.join(flags)}."


def _lacks_memory_for_doubling(usage: Usage) -> bool:
    return usage.total_bytes > 0 and usage.peak_bytes > _MAX_MEMORY_FOR_DOUBLING * usage.total_bytes
