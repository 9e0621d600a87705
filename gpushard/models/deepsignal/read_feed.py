"""Batches for the network straight from fast5 files, extracted ahead of it."""

import copy
import multiprocessing
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from gpushard.base import InputError, console, parallel
from gpushard.interfaces.batch import Batch
from gpushard.interfaces.record_kinds import Files
from gpushard.job import InputWarning
from gpushard.models.deepsignal.extraction import Features, Settings, extract

_PROBED_FILES = 500
_PROBED_SHARDS = 25
_settings: Settings  # in an extracting process


class ReadFeed:
    _source: Files

    def __init__(self, settings: Settings) -> None:
        self._extract = partial(extract, settings=settings)
        # Processes, as h5py serves one thread at a time; forked now, before a runtime has threads.
        self._processes = parallel.worker_threads() - 1
        self._pool = None
        if self._processes > 1:
            fork = multiprocessing.get_context("fork")
            self._pool = ProcessPoolExecutor(self._processes, fork, _remember, (settings,))
            self._pool.submit(int).result()

    def turned_to(self, source: Files) -> "ReadFeed":
        """A feed for these files. It shares this one's processes."""
        feed = copy.copy(self)
        feed._source = source
        feed._probe()
        return feed

    def batches(self, index: int, size: int, remarks: list[InputWarning]) -> Iterator[Batch[Any]]:
        paths = self._source.paths(index)
        extracting = _extract_remembered if self._pool else self._extract
        held: list[dict[str, Any]] = []
        found = parallel.mapped(extracting, paths, self._pool, self._processes)
        for number, (path, features) in enumerate(zip(paths, found, strict=True), 1):
            if features.unusable:
                remarks.append(InputWarning(str(path), f"unusable: {features.unusable}"))
            elif features.unknown_contig:
                reason = "called, but with pos_in_strand -1: its contig is not in --reference"
                remarks.append(InputWarning(str(path), reason))
            held += [features.columns] if features.columns else []
            count = sum(len(columns["site"]) for columns in held)
            ready = count if number == len(paths) else count - count % size
            if not ready:
                continue
            data = {name: np.concatenate([columns[name] for columns in held]) for name in held[0]}
            whole = Batch(data, count, number / len(paths), partial(_locate, data["site"]))
            yield from (whole.part(start, size) for start in range(0, ready, size))
            held = [whole.part(ready, size).data] if ready < count else []

    def _probe(self) -> None:
        """Fail now if, of files from all over the job, none can be used."""
        shards = len(self._source.plan.shards)
        indices = range(0, shards, -(-shards // _PROBED_SHARDS))
        if sum(shard.stop - shard.start for shard in self._source.plan.shards) <= _PROBED_FILES:
            indices, share = range(shards), _PROBED_FILES
        else:
            share = _PROBED_FILES // len(indices)
        reasons: Counter[str] = Counter()
        for paths in map(self._source.paths, indices):
            for path in paths[:: -(-len(paths) // share)]:
                if not (reason := self._extract(path).unusable):
                    return
                reasons[reason] += 1
        listed = "".join(f"\n  {count:,}: {reason}" for reason, count in reasons.most_common(5))
        raise InputError(
            f"No read can be used, of {console.count(reasons.total(), 'file')} tried in "
            f"{self._source.plan.paths[0]}:{listed}"
        )


def _remember(settings: Settings) -> None:
    global _settings
    _settings = settings


def _extract_remembered(path: Path) -> Features:
    return extract(path, _settings)


def _locate(sites: Any, position: int) -> str:
    chrom, pos, _, _, name, _ = sites[position].decode().split("\t")
    return f"{chrom}:{pos} in the read {name}"
