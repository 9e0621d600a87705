"""Join the columns of --keep-columns to a batch's results."""

from gpushard.formats import arrow, result_tables
from gpushard.formats.arrow import NamedArray, Table


def prepend(kept: Table | None, results: Table) -> Table:
    """Return a table of the kept columns, if there are any, followed by the result columns.

    Both tables must have the same number of rows.
    """
    if kept is None:
        return results
    assert len(kept) == len(results)
    kept_columns = [
        NamedArray(field.with_name(result_tables.KEPT_PREFIX + field.name), array)
        for field, array in arrow.columns_of(kept)
    ]
    return arrow.build_table([*kept_columns, *arrow.columns_of(results)], len(results))
