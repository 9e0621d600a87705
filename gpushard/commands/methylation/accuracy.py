"""Measure how well calls agree with the known labels of their sites."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from gpushard.base import InputError, console
from gpushard.base.roc import AreaUnderCurve
from gpushard.commands.methylation.repeats import RepeatFinder
from gpushard.formats import calls
from gpushard.formats.call_tables import TRUE_LABEL
from gpushard.formats.database import Database
from gpushard.splitter.input_names import NamedInput

#: The cut-offs on |prob_0 - prob_1|, as for `frequency --prob-cf`: 0, 0.025, ..., 0.975.
_CUT_OFFS = np.arange(40) / 40
#: `level` is the index of the highest cut-off that a call passes.
_SCHEMA = pa.schema(
    {"prob_1": pa.float64(), "level": pa.int8(), "truth": pa.int8(), "label": pa.int8()}
)
_COUNT = "CREATE TEMP TABLE counts AS SELECT *, count(*) AS calls FROM incoming GROUP BY ALL"
_CONFUSION = "SELECT level, truth, label, sum(calls) FROM counts GROUP BY ALL"
#: All rows with the same prob_1 are in one group, so that no tie is torn apart by a batch's end.
_BY_SCORE = """
    SELECT prob_1, sum(calls * truth)::BIGINT AS positives,
        sum(calls * (1 - truth))::BIGINT AS negatives
    FROM counts GROUP BY prob_1 ORDER BY prob_1
"""
_ROC_POINTS_PER_BATCH = 500


class LabelledFile(NamedTuple):
    """A file of calls, and the true label of its calls, or None if the file has that column."""

    named: NamedInput
    truth: int | None


@dataclass(frozen=True)
class CutOff:
    """One row of the output. A ratio is None if its denominator is 0."""

    cut_off: float
    calls: int
    share_kept: float
    accuracy: float | None
    precision: float | None
    recall: float | None
    specificity: float | None
    #: The area under the ROC curve of prob_1. It is given only for all calls, at the cut-off 0.
    auc: float | None
    true_positives: int
    false_positives: int
    true_negatives: int
    false_negatives: int


@dataclass(frozen=True)
class Accuracy:
    """The outcome of the evaluation."""

    rows: list[CutOff]
    #: Points of the ROC curve, each a false positive rate and a true positive rate.
    roc_curve: np.ndarray


def measure(database: Database, files: Sequence[LabelledFile]) -> Accuracy:
    """Read the calls, and compare them with the truth."""
    repeats = RepeatFinder()
    database.consume(_scored_batches(files, repeats), _SCHEMA, _COUNT)
    repeats.warn()
    area, roc_curve = _roc(database)
    if area.value is None:
        raise InputError(
            f"Every call is on a site with the true label {int(area.positives > 0)}. Give calls "
            "on both modified and unmodified sites, as with --positive and --negative."
        )
    if area.value < 0.5:
        console.warn("the AUC is below 0.5. Check that positives and negatives are not swapped.")
    counts = np.zeros((len(_CUT_OFFS), 2, 2), np.int64)
    for level, truth, label, call_count in database.rows(_CONFUSION):
        counts[: level + 1, truth, label] += call_count
    total = area.positives + area.negatives
    rows = [
        _row(cut_off, confusion, total, None if cut_off else area.value)
        for cut_off, confusion in zip(_CUT_OFFS.tolist(), counts.tolist(), strict=True)
    ]
    return Accuracy(rows, roc_curve)


def _scored_batches(
    files: Sequence[LabelledFile], repeats: RepeatFinder
) -> Iterator[pa.RecordBatch]:
    for file in files:
        rows_read = 0
        for batch in calls.read(file.named.path):
            repeats.add(str(file.named), batch)
            margins = np.abs(batch["prob_0"].to_numpy() - batch["prob_1"].to_numpy())
            levels = np.searchsorted(_CUT_OFFS, margins, side="right") - 1
            truths = _true_labels(file, batch, rows_read)
            columns = [batch["prob_1"], levels.astype(np.int8), truths, batch["label"]]
            yield pa.record_batch(columns, _SCHEMA)
            rows_read += len(batch)


def _true_labels(file: LabelledFile, batch: pa.RecordBatch, rows_before: int) -> np.ndarray:
    """Return each call's true label. Raise if it is unknown, or if two sources disagree on it."""
    if TRUE_LABEL not in batch.schema.names:
        if file.truth is None:
            raise InputError(
                f"{file.named} has no true labels. Give it with --positive or --negative, or call "
                "labelled features with `run --keep-columns label`."
            )
        return np.full(len(batch), file.truth, np.int8)
    in_file: np.ndarray = batch[TRUE_LABEL].to_numpy()
    if file.truth is not None and (in_file != file.truth).any():
        flag = "--positive" if file.truth else "--negative"
        row = rows_before + int((in_file != file.truth).argmax()) + 1
        raise InputError(
            f"{file.named}, row {row:,}: the true label is {1 - file.truth}, but the file was "
            f"given with {flag}. To use the file's own labels, name it without that flag."
        )
    return in_file


def _roc(database: Database) -> tuple[AreaUnderCurve, np.ndarray]:
    """Return the exact area under the ROC curve, and enough of the curve's points to draw it."""
    area = AreaUnderCurve()
    counts_below = [np.zeros((1, 2))]  # The negatives and positives below each point's threshold.
    for batch in database.batches(_BY_SCORE):
        scores, positives, negatives = (column.to_numpy() for column in batch.columns)
        counts = np.stack([negatives, positives], axis=1).cumsum(axis=0)
        drawn = np.linspace(0, len(batch) - 1, _ROC_POINTS_PER_BATCH).astype(int)
        counts_below.append(counts[drawn] + [area.negatives, area.positives])
        area.add(scores, positives, negatives)
    totals = np.maximum([area.negatives, area.positives], 1)
    return area, 1 - np.concatenate(counts_below) / totals


def _row(cut_off: float, confusion: list[list[int]], total: int, auc: float | None) -> CutOff:
    (true_negatives, false_positives), (false_negatives, true_positives) = confusion
    kept = sum(map(sum, confusion))
    return CutOff(
        cut_off=cut_off,
        calls=kept,
        share_kept=kept / total,
        accuracy=_ratio(true_positives + true_negatives, kept),
        precision=_ratio(true_positives, true_positives + false_positives),
        recall=_ratio(true_positives, true_positives + false_negatives),
        specificity=_ratio(true_negatives, true_negatives + false_positives),
        auc=auc,
        true_positives=true_positives,
        false_positives=false_positives,
        true_negatives=true_negatives,
        false_negatives=false_negatives,
    )


def _ratio(part: int, whole: int) -> float | None:
    return part / whole if whole else None
