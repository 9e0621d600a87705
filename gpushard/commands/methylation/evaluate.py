"""`evaluate`: compare calls with known labels, or frequencies with bisulphite sequencing."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict
from pathlib import Path

from gpushard.base import UsageError, console, extras
from gpushard.base.json_types import JsonObject
from gpushard.commands import output_names
from gpushard.commands.methylation import accuracy, correlation, tables
from gpushard.commands.methylation.accuracy import LabelledFile
from gpushard.commands.methylation.options import EvaluateOptions, TableOutputOptions
from gpushard.formats.database import Database
from gpushard.merger import destination
from gpushard.splitter.input_names import NamedInput

#: The rows of the output, and a function that draws them into an image file.
_Outcome = tuple[list[JsonObject], Callable[[Path], None]]
#: The text for a figure that is undefined. R and pandas both read it as a missing value.
_UNDEFINED = "NA"


def evaluate(
    labelled: Sequence[str], options: EvaluateOptions, to: TableOutputOptions
) -> list[JsonObject]:
    """Write the table and any preview, and return the table's rows.

    `labelled` names the files of calls that have their true labels in a column.
    """
    call_names = [*labelled, *options.positive, *options.negative]
    table_names = [name for name in (options.frequency, options.bisulfite) if name]
    if bool(call_names) == bool(table_names) or len(table_names) == 1:
        raise UsageError(
            "Give either calls, with --positive and --negative, or two tables, with --frequency "
            "and --bisulfite."
        )
    if call_names and options.min_bisulfite_coverage > 1:
        raise UsageError("--min-bisulfite-coverage applies only with --bisulfite.")
    files = tables.resolve_files(call_names or table_names)
    _check_outputs(files, options, to)
    with tables.open_database(to.output, to.scratch) as database:
        if call_names:
            truths: list[int | None] = [None] * len(labelled)
            truths += [1] * len(options.positive) + [0] * len(options.negative)
            rows, draw = _evaluate_calls(database, list(map(LabelledFile, files, truths)))
        else:
            rows, draw = _evaluate_frequencies(database, files, options.min_bisulfite_coverage)
    tables.write(to.output, _lines(rows))
    if options.preview:
        with destination.writing_output(destination.resolve(options.preview)) as draft:
            draw(draft)
    return rows


def _check_outputs(
    files: Sequence[NamedInput], options: EvaluateOptions, to: TableOutputOptions
) -> None:
    tables.check_name("evaluate", to.output)
    if options.preview:
        extras.require("plots", "matplotlib")
    for output in filter(None, [to.output, options.preview]):
        if output_names.has_name_placeholder(output):
            raise UsageError(
                f"{output} contains {output_names.NAME}, but `evaluate` pools all of its inputs. "
                "Give the output a plain name."
            )
        destination.check(None, list(map(str, files)), output, force=to.force, folder=False)


def _evaluate_calls(database: Database, files: Sequence[LabelledFile]) -> _Outcome:
    measured = accuracy.measure(database, files)
    rows = [asdict(row) for row in measured.rows]
    figures = ", ".join(
        f"{name} {_rounded(rows[0][name.lower()])}"
        for name in ("AUC", "accuracy", "precision", "recall")
    )
    console.info(f"On all {console.count(rows[0]['calls'], 'call')}: {figures}.")

    def draw(path: Path) -> None:
        from gpushard.commands.methylation import plots

        plots.draw_accuracy(measured, path)

    return rows, draw


def _evaluate_frequencies(
    database: Database, files: Sequence[NamedInput], min_bisulfite_coverage: int
) -> _Outcome:
    nanopore, bisulfite = files
    measured = correlation.measure(database, nanopore.path, bisulfite.path, min_bisulfite_coverage)
    everything = measured.rows[0]
    console.info(
        f"On all shared sites: Pearson's r {_rounded(everything.pearson)}, Spearman's rho "
        f"{_rounded(everything.spearman)}."
    )

    def draw(path: Path) -> None:
        from gpushard.commands.methylation import plots

        plots.draw_correlation(measured, path)

    return [asdict(row) for row in measured.rows], draw


def _rounded(value: float | None) -> str:
    return "undefined" if value is None else f"{value:.4f}"


def _lines(rows: Sequence[JsonObject]) -> Iterator[bytes]:
    """Yield a header, and then a tab-separated line for each row."""
    yield ("\t".join(rows[0]) + "\n").encode()
    for row in rows:
        cells = [_UNDEFINED if value is None else str(value) for value in row.values()]
        yield ("\t".join(cells) + "\n").encode()
