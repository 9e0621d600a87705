"""Write a paragraph for the methods section of a paper, from what a job has recorded."""

import os
from collections import Counter
from collections.abc import Iterable, Sequence

from gpushard.base import console
from gpushard.base.json_types import JsonObject
from gpushard.job import history
from gpushard.job.history import RunRecord
from gpushard.runner.gpus.devices import CPU

#: The libraries that the paragraph names, by their modules. The page lists all of the others.
_LIBRARY_TITLES = {
    "python": "Python",
    "torch": "PyTorch",
    "tensorflow": "TensorFlow",
    "keras": "Keras",
    "onnxruntime": "ONNX Runtime",
    "jax": "JAX",
    "transformers": "Transformers",
    "numpy": "NumPy",
}
_MAX_FILES = 4


def paragraph(status: JsonObject, runs: Sequence[RunRecord], worker: str | None) -> str:
    """Return the paragraph. `runs` are the runs whose workers made the present results."""
    sentences = [_describe_work(status, runs, worker)]
    if runs:
        sentences += [_describe_hardware(runs), _describe_software(runs), _describe_files(runs)]
    failed = [sample["name"] for sample in status.get("samples", ()) if sample["state"] == "failed"]
    if failed:
        names = console.excerpt(", ".join(failed), 200)
        total = console.count(len(status["samples"]), "sample")
        sentences.append(f"Of {total}, {len(failed):,} failed: {names}.")
    sentences += [f"Note: {note}" for note in status.get("notes", ())]
    return " ".join(filter(None, sentences))


def _describe_work(status: JsonObject, runs: Sequence[RunRecord], worker: str | None) -> str:
    program = "an earlier gpushard, which recorded neither its version nor the hardware"
    if runs:
        days = [history.iso_time(time)[:10] for time in (runs[0].started, _last_end(runs))]
        when = f"on {days[0]}" if days[0] == days[1] else f"from {days[0]} to {days[1]}"
        program = f"gpushard {_listed(run.version for run in runs)} {when} (UTC)"
    if worker is None:
        training = status["training"]
        steps = f" for {console.count(training['step'], 'step')}" if training["step"] else ""
        unfinished = "" if training["state"] == "done" else " The training did not finish."
        return f"The model was trained{steps} with {program}.{unfinished}"
    workers = _listed(f"`{label}`" for label in [*(run.worker for run in runs), worker] if label)
    shards = status["shards"]
    part = console.count(shards["total"], "shard")
    if shards["done"] < shards["total"]:
        part = f"only {shards['done']:,} of the input's {part}"
    return (
        f"{console.count(status['records_in'], 'record')}, in {part}, were processed by "
        f"{workers} under {program}, and gave {console.count(status['records_out'], 'result')}."
    )


def _last_end(runs: Sequence[RunRecord]) -> float:
    return max(run.started + run.seconds for run in runs)


def _describe_hardware(runs: Sequence[RunRecord]) -> str:
    workers = [worker for run in runs for worker in run.workers]
    cards = {card["uuid"]: card for worker in workers for card in worker["cards"]}
    counts = Counter(card["name"] or "unnamed" for card in cards.values())
    parts = [f"{count} {name} GPU{'s' if count > 1 else ''}" for name, count in counts.items()]
    unknown = {(each["host"], each["device"]) for each in workers if not each["cards"]}
    unknown_gpus = [device for _, device in unknown if CPU not in device]
    if unknown_gpus:
        parts.append(f"{console.count(len(unknown_gpus), 'GPU')} of an unrecorded model")
    if len(unknown_gpus) < len(unknown):
        parts.append("the CPU")
    hosts = console.count(len({worker["host"] for worker in workers}), "host")
    drivers = _listed(card["driver"] for card in cards.values() if card["driver"])
    with_driver = f" (driver {drivers})" if drivers else ""
    return f"It ran on {hosts}, with {_listed(parts)}{with_driver}."


def _describe_software(runs: Sequence[RunRecord]) -> str:
    # A command's own libraries are unknown, and gpushard's do not compute its results.
    environments = [
        run.interpreter_libraries or run.libraries
        for run in runs
        if not (run.worker or "").startswith("-- ")
    ]
    parts = []
    for module, title in _LIBRARY_TITLES.items():
        if versions := _listed(each[module] for each in environments if module in each):
            parts.append(f"{title} {versions}")
    return f"It used {_listed(parts)}." if parts else ""


def _describe_files(runs: Sequence[RunRecord]) -> str:
    files = list(_hashes_by_path(runs).items())
    parts = [
        f"{os.path.basename(path)} had the SHA-256 {', and later '.join(hashes)}"
        for path, hashes in files[:_MAX_FILES]
    ]
    if len(files) > _MAX_FILES:
        parts.append(f"the report lists {len(files) - _MAX_FILES:,} more")
    return f"Of its files, {_listed(parts)}." if parts else ""


def _hashes_by_path(runs: Sequence[RunRecord]) -> dict[str, list[str]]:
    """Return the successive checksums of each file."""
    hashes: dict[str, list[str]] = {}
    for run in runs:
        for file in run.files:
            if file["sha256"] and file["sha256"] not in hashes.setdefault(file["path"], []):
                hashes[file["path"]].append(file["sha256"])
    return hashes


def _listed(items: Iterable[str]) -> str:
    """Join the distinct items, as in "a, b and c"."""
    distinct = list(dict.fromkeys(items))
    if len(distinct) < 2:
        return "".join(distinct)
    return f"{', '.join(distinct[:-1])} and {distinct[-1]}"
