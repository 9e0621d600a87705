"""Decide which feature rows are trained on, which are held out, and which are left out."""

from collections.abc import Iterable, Iterator
from enum import IntEnum
from pathlib import Path

import numpy as np
import pyarrow as pa
import xxhash

from gpushard.formats import database
from gpushard.models.deepsignal.rows import SiteArrays


class RowRole(IntEnum):
    """What a row is used for. The values are saved in the job folder."""

    TRAINING = 0
    VALIDATION = 1
    UNUSED = 2


#: The place of the read's name among the tab-separated cells that describe a site.
_READ_CELL = 4
#: `n` numbers the rows. `read` and `kmer` are seeded hashes, and `draw` is a random number.
_SCHEMA = pa.schema(
    {
        "n": pa.int64(),
        "read": pa.uint64(),
        "kmer": pa.uint64(),
        "draw": pa.uint64(),
        "label": pa.int8(),
    }
)
# The reads are divided into those with only positives, only negatives and both. In each group,
# reads are held out in random order for as long as that brings their rows closer to the fraction.
# A group's first read is always held out and its last never, so that both parts get both labels.
_HOLD_OUT = """
    CREATE TEMP TABLE reads AS
    SELECT read, $1 > 0 AND lead(read) OVER in_order IS NOT NULL AND (
        lag(read) OVER in_order IS NULL
        OR sum(size) OVER in_order - size / 2 < $1 * sum(size) OVER (PARTITION BY kind)
    ) AS is_held_out
    FROM (SELECT read, count(*) AS size, min(label) + max(label) AS kind FROM rows GROUP BY read)
    WINDOW in_order AS (PARTITION BY kind ORDER BY read)
"""
_DIVIDED = "CREATE TEMP VIEW divided AS SELECT * FROM rows JOIN reads USING (read)"
_ALL_ROWS = "SELECT is_held_out::TINYINT FROM divided ORDER BY n"
# Each part is balanced by itself. A k-mer keeps as many negatives as it has positives, or all that
# it has. Any shortfall is shared equally among the k-mers that no positive has.
_RANK_NEGATIVES = """
    CREATE TEMP TABLE negatives AS
    SELECT n, is_held_out, draw, coalesce(positives, 0) AS positives,
        row_number() OVER (PARTITION BY is_held_out, kmer ORDER BY draw) AS rank
    FROM divided LEFT JOIN (
        SELECT is_held_out, kmer, count(*) AS positives FROM divided WHERE label = 1 GROUP BY ALL
    ) USING (is_held_out, kmer)
    WHERE label = 0
"""
_BALANCED_ROWS = f"""
    WITH matched AS (SELECT n, is_held_out FROM negatives WHERE rank <= positives),
    shortfalls AS (
        SELECT is_held_out, sum(change) AS shortfall FROM (
            SELECT is_held_out, 1 AS change FROM divided WHERE label = 1
            UNION ALL SELECT is_held_out, -1 FROM matched
        ) GROUP BY is_held_out
    ),
    fillers AS (
        SELECT n FROM negatives JOIN shortfalls USING (is_held_out) WHERE positives = 0
        QUALIFY row_number() OVER (PARTITION BY is_held_out ORDER BY rank, draw) <= shortfall
    )
    SELECT if(label = 1 OR is_kept, is_held_out::TINYINT, {RowRole.UNUSED:d})::TINYINT
    FROM divided LEFT JOIN (
        SELECT n, true AS is_kept FROM matched UNION ALL SELECT n, true FROM fillers
    ) USING (n)
    ORDER BY n
"""


def assign_roles(
    shards: Iterable[SiteArrays], scratch: Path, *, held_out: float, balance: bool, seed: int
) -> Iterator[np.ndarray]:
    """Yield the `RowRole` of every row, in input order and in parts of any size.

    Args:
        shards: The rows, with their labels.
        scratch: A folder for temporary files.
        held_out: The fraction of the rows to hold out, as whole reads.
        balance: Whether to leave out negatives until their k-mers match those of the positives.
        seed: The seed for both choices.
    """
    with database.temporary(scratch) as tables:
        tables.consume(_keys(shards, seed), _SCHEMA, "CREATE TEMP TABLE rows AS FROM incoming")
        tables.rows(_HOLD_OUT, [held_out])
        tables.rows(_DIVIDED)
        if balance:
            tables.rows(_RANK_NEGATIVES)
        for batch in tables.batches(_BALANCED_ROWS if balance else _ALL_ROWS):
            yield batch.column(0).to_numpy()


def _keys(shards: Iterable[SiteArrays], seed: int) -> Iterator[pa.RecordBatch]:
    def hashes(texts: Iterable[bytes]) -> np.ndarray:
        return np.array([xxhash.xxh3_64_intdigest(text, seed) for text in texts], np.uint64)

    rng = np.random.default_rng(seed)
    row_count = 0
    for arrays in shards:
        size = len(arrays["label"])
        columns = [
            np.arange(row_count, row_count + size),
            hashes(site.split(b"\t")[_READ_CELL] for site in arrays["site"]),
            hashes(arrays["kmer"]),
            rng.bit_generator.random_raw(size),
            arrays["label"],
        ]
        yield pa.record_batch(columns, _SCHEMA)
        row_count += size
