"""`frequency` on 20 million generated calls at 2 million sites, against a Python dictionary.

`frequency_speed.py genome` shows its memory at 56 million sites. It needs 20 GB of disk.
"""

import os
import sys

from common import HERE, gpushard, measure, report, workspace
from support.plain_frequency import plain

GENERATE = """
    COPY (
        SELECT 'chr' || site % 23, site * 50, '+', site * 50, md5((n // 200)::TEXT), 't',
            (1 - p)::FLOAT, p::FLOAT, (p > 0.5)::INT, upper(md5(site::TEXT)[:17])
        FROM (
            SELECT n, (n // 200 * 7919 * 200 + n % 200) % {sites} AS site,
                hash(n) % 9999991 / 1e7 AS p
            FROM range({calls}) AS numbers(n)
        )
    ) TO '{path}' (DELIMITER '\t', HEADER false)
"""


def differing(folder):
    """A sum that lies on a rounding tie can go either way with the order of its terms."""
    ties = others = 0
    with open(folder / "ours.tsv") as one, open(folder / "plain.tsv") as other:
        for a, b in (
            map(str.split, pair) for pair in zip(one, other, strict=True) if len(set(pair)) > 1
        ):
            near = all(abs(float(a[at]) - float(b[at])) < 0.0011 for at in (4, 5))
            ties += (tie := near and a[:4] + a[6:] == b[:4] + b[6:])
            others += not tie
    print(f"{ties} rows differ in the last digit of a sum")
    return others


def ours(folder, calls, sites):
    import duckdb

    duckdb.execute(GENERATE.format(calls=calls, sites=sites, path=folder / "calls.tsv"))
    os.sync()  # or writing it out would compete with the measurement
    cost = gpushard("frequency", "calls.tsv", "-o", "ours.tsv", cwd=folder)
    found = sum(1 for _ in open(folder / "ours.tsv", "rb"))  # noqa: SIM115
    print(f"{calls:,} calls at {found:,} sites: {cost.seconds:.1f} s")
    report("MB", cost.peak_mb, most=2000)
    return cost


if __name__ == "__main__" and sys.argv[1:2] == ["plain"]:
    plain(*sys.argv[2:])
elif __name__ == "__main__":
    with workspace() as folder:
        if sys.argv[1:] == ["genome"]:
            ours(folder, 56_000_000, 56_000_000)
        else:
            cost = ours(folder, 20_000_000, 2_000_000)
            words = [sys.executable, HERE / "frequency_speed.py", "plain", "calls.tsv", "plain.tsv"]
            peer = measure(*words, cwd=folder)
            print(f"dictionary: {peer.seconds:.1f} s, {peer.peak_mb:.0f} MB")
            report("rows that differ beyond a tie in a sum", differing(folder), most=0)
            report("times the dictionary's speed", peer.seconds / cost.seconds, least=5)
