"""Which rows a deepsignal training uses, holds out and leaves out."""

from pathlib import Path

import numpy as np
import pandas as pd

from gpushard.training.deepsignal.selection import RowRole, assign_roles


def with_roles(rows, shard_rows=70, **options):
    shards = []
    for start in range(0, len(rows), shard_rows):
        part = rows[start : start + shard_rows]
        sites = [f"chr1\t1\t+\t1\t{read}\tt".encode() for read in part.read]
        kmers = list(map(str.encode, part.kmer))
        shards.append({"site": sites, "kmer": kmers, "label": part.label.to_numpy(np.int8)})
    parts = assign_roles(shards, Path(), **{"held_out": 0, "balance": False, "seed": 0, **options})
    return rows.assign(role=np.concatenate(list(parts)))


def test_whole_reads_of_both_labels_are_held_out():
    reads = np.random.default_rng(0).integers(100, size=2000)
    rows = pd.DataFrame({"read": reads, "kmer": "ACG", "label": reads < 10})
    found = with_roles(rows, held_out=0.2)
    assert (found.groupby("read").role.nunique() == 1).all()
    shares = (found.role == RowRole.VALIDATION).groupby(found.label).mean()
    assert shares.between(0.13, 0.27).all()
    assert found.equals(with_roles(rows, shard_rows=999, held_out=0.2))
    assert not found.equals(with_roles(rows, held_out=0.2, seed=1))


def test_negatives_match_the_positives_kmers_and_a_shortfall_is_shared():
    counts = {("A", 1): 30, ("A", 0): 500, ("C", 1): 20, ("C", 0): 8, ("G", 0): 90, ("T", 0): 9}
    pairs = [pair for pair, count in counts.items() for _ in range(count)]
    found = with_roles(pd.DataFrame(pairs, columns=["kmer", "label"]).assign(read=0), balance=True)
    used = found[found.role == RowRole.TRAINING].groupby(["kmer", "label"]).size().to_dict()
    assert used == counts | {("A", 0): 30, ("G", 0): 6, ("T", 0): 6}
