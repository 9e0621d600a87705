"""Draw the results of `evaluate`."""

import math
from pathlib import Path

from matplotlib.colors import LogNorm
from matplotlib.figure import Figure

from gpushard.commands.methylation.accuracy import Accuracy
from gpushard.commands.methylation.correlation import Correlation

_SIZE_INCHES = (10, 4.5)
_DOTS_PER_INCH = 100


def draw_accuracy(accuracy: Accuracy, path: Path) -> None:
    """Draw the ROC curve, and the accuracy against the share of calls that a cut-off keeps."""
    figure = Figure(_SIZE_INCHES, _DOTS_PER_INCH, layout="constrained")
    left, right = figure.subplots(1, 2)
    left.plot([0, 1], [0, 1], ":", color="grey")
    left.plot(*accuracy.roc_curve.T)
    left.set(
        title=f"ROC curve (AUC {accuracy.rows[0].auc:.4f})",
        xlabel="false positive rate",
        ylabel="true positive rate",
    )
    rows = [row for row in accuracy.rows if row.calls]
    right.plot([row.share_kept for row in rows], [row.accuracy for row in rows], "o-", markersize=3)
    right.set(
        title="Accuracy at each cut-off",
        xlabel="share of calls kept",
        ylabel="accuracy",
        xlim=(-0.02, 1.02),
    )
    figure.savefig(path, format="png")


def draw_correlation(correlation: Correlation, path: Path) -> None:
    """Draw the two frequencies of all sites, and the correlations against the coverage."""
    figure = Figure(_SIZE_INCHES, _DOTS_PER_INCH, layout="constrained")
    left, right = figure.subplots(1, 2)
    scale = LogNorm(1, max(10, correlation.density.max()))
    image = left.imshow(correlation.density, origin="lower", extent=(0, 1, 0, 1), norm=scale)
    figure.colorbar(image, label="sites")
    left.set(title="All shared sites", xlabel="bisulphite frequency", ylabel="nanopore frequency")
    coverages = [row.min_coverage for row in correlation.rows]
    for name in ("pearson", "spearman"):
        values = [getattr(row, name) for row in correlation.rows]
        points = [math.nan if value is None else value for value in values]
        right.plot(coverages, points, "o-", markersize=3, label=name.capitalize())
    right.set(title="Correlation", xlabel="minimum nanopore coverage")
    right.legend()
    figure.savefig(path, format="png")
