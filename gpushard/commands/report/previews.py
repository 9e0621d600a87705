"""Show what a job has made: the first rows of its results, a volume, or a training's curves."""

import csv
import io
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from gpushard.base import Error, extras, storage
from gpushard.commands.merge import origin_of
from gpushard.commands.report import charts
from gpushard.commands.report.charts import Chart, Line
from gpushard.commands.snapshots import Snapshot
from gpushard.job import Job, datasets, plan as plans
from gpushard.merger import contents, destination, excerpts, merging
from gpushard.merger.destination import OutputRecord
from gpushard.merger.options import MergeOptions
from gpushard.merger.results import Result
from gpushard.training import folder as training_folder

_LINES = 10
#: A larger result is quoted without being verified, which would take too long.
_MAX_VERIFIED_BYTES = 1 << 30
#: The charts of a training: the label of each, and the columns of history.tsv that it draws.
_CURVES = {
    "loss": ("loss", "validation_loss"),
    "accuracy and AUC": ("validation_accuracy", "validation_auc"),
}


@dataclass(frozen=True)
class Preview:
    """The start of a job's results, as either lines or an image."""

    caption: str
    lines: list[str] = field(default_factory=list)
    image: str | None = None  # A data URL.


def of_results(snapshot: Snapshot) -> Preview | None:
    """Return the preview of the first dataset that has results, or None if no dataset has any."""
    receipt = next((receipt for receipt in snapshot.receipts if receipt.size), None)
    if not receipt or not snapshot.plan or not snapshot.generation:
        return None
    all_datasets = datasets.list_datasets(snapshot.job, snapshot.plan)
    dataset = datasets.dataset_containing(all_datasets, receipt.shard)
    plan = plans.load(dataset.job) if dataset.name else snapshot.plan
    origin = origin_of(dataset.job, plan, snapshot.generation)
    of_sample = f" of the sample {dataset.name}" if dataset.name else ""
    shard = receipt.shard - dataset.shards.start
    if plan.grid:
        return _of_volume(origin, of_sample)
    if snapshot.listing.cleaned and storage.exists(
        dataset.job.cleaned_mark(origin.generation.folder)
    ):
        return Preview("The shards' results were removed by `merge --clean`.")
    result = Result(receipt, origin.generation.results(origin.job).path)
    if receipt.size <= _MAX_VERIFIED_BYTES and (problem := result.find_damage()):
        return Preview(f"The result of shard {shard:,}{of_sample} is damaged: {problem}.")
    lines = excerpts.first_lines(origin, replace(receipt, shard=shard), _LINES)
    if not lines:
        return Preview("The results cannot be shown as text.")
    return Preview(f"The start of the result of shard {shard:,}{of_sample}.", lines)


def _of_volume(origin: merging.ResultOrigin, of_sample: str) -> Preview:
    """Draw the merged volume if the job's output is there, and otherwise one finished tile."""
    if extras.missing("PIL"):
        return Preview("A volume's preview needs gpushard's `volumes` extra.")
    from gpushard.merger.volumes import preview

    folder = origin.generation.results(origin.job)
    results = [Result(receipt, folder.path) for receipt in folder.receipts()]
    for output, options in _current_outputs(origin, results):
        with suppress(Error, OSError):
            picture = preview.draw_output(origin.plan, results, output, labels=options.labels)
            caption = f"The middle slices of {output.name}, with the tiles outlined."
            return Preview(caption, image=_as_url(picture))
    with suppress(Error, OSError):
        result = results[len(results) // 2]
        picture = preview.draw_tile(origin.plan, result)
        caption = f"The result of tile {result.receipt.shard:,}{of_sample}."
        return Preview(caption, image=_as_url(picture))
    return Preview("Neither the output nor a tile's result can be read.")


def _current_outputs(
    origin: merging.ResultOrigin, results: list[Result]
) -> Iterator[tuple[Path, MergeOptions]]:
    """Yield each output on a disk that was merged from these results, with its merge's options."""
    receipts = [result.receipt for result in results]
    records = list(storage.read_each(origin.job.outputs, OutputRecord))
    for options in (MergeOptions(labels=True), MergeOptions(blend=True), MergeOptions()):
        digest = contents.digest(origin.job, origin.generation, receipts, options)
        for record in records:
            path = Path(record.path)
            if record.content == digest and destination.may_be_ours(origin.job, path):
                yield path, options


def _as_url(picture: Any) -> str:
    buffer = io.BytesIO()
    picture.save(buffer, "PNG")
    return charts.data_url(buffer.getvalue(), "image/png")


def of_training(job: Job) -> dict[str, Chart]:
    """Return the charts of a training's epochs, by their labels."""
    training_run = training_folder.current_run(training_folder.training_dir(job))
    if not training_run or not training_run.checkpoints() or not training_run.history.exists():
        return {}
    with open(training_run.history, newline="") as file:
        epochs = list(csv.DictReader(file, delimiter="\t"))
    drawn = {}
    for label, columns in _CURVES.items():
        lines: dict[str, Line] = {}
        for column in columns:
            if rows := [epoch for epoch in epochs if epoch.get(column)]:
                steps = [float(row["step"]) for row in rows]
                lines[column.replace("_", " ")] = (steps, [float(row[column]) for row in rows])
        if lines:
            drawn[label] = charts.draw_lines(lines, "step", label)
    return drawn
