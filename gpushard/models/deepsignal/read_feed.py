"""Read batches of sites from fast5 files, for the network or for `extract`."""

import math
from collections import Counter
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np

from gpushard.base import AttemptError, InputError, console
from gpushard.interfaces.batch import Batch
from gpushard.interfaces.engine import PrepareEach
from gpushard.interfaces.record_kinds import Files
from gpushard.job import InputWarning
from gpushard.models.deepsignal import site_batches
from gpushard.models.deepsignal.extraction import Features, MakeColumns, Settings, extract
from gpushard.models.deepsignal.rows import SiteArrays

# The search for one usable read tries at most this many files, from at most this many shards.
_PROBED_FILES = 500
_PROBED_SHARDS = 25
#: How many different reasons the error shows if that search fails.
_REASONS_SHOWN = 5


class ReadFeed:
    """A `SiteFeed` whose preparer extracts the features of one fast5 file."""

    def __init__(self, source: Files, settings: Settings, make_columns: MakeColumns) -> None:
        self.preparer = partial(extract, settings=settings, make_columns=make_columns)
        self._source = source
        self._check_any_read_is_usable()

    def batches(
        self, index: int, size: int, prepare_each: PrepareEach, warnings: list[InputWarning]
    ) -> Iterator[Batch[SiteArrays]]:
        """Yield the sites of a shard's reads. Every batch but the last has `size` sites."""
        return site_batches.regroup(self._reads(index, prepare_each, warnings), size)

    def _reads(
        self, index: int, prepare_each: PrepareEach, warnings: list[InputWarning]
    ) -> Iterator[Batch[SiteArrays]]:
        paths = self._source.paths(index)
        extracted = prepare_each(paths)
        for files_done, (path, features) in enumerate(zip(paths, extracted, strict=True), 1):
            if not isinstance(features, Features):
                raise AttemptError(f"{features}. That was for {path}")
            if features.unusable:
                warnings.append(InputWarning(str(path), f"unusable: {features.unusable}"))
            warnings.extend(InputWarning(str(path), remark) for remark in features.remarks)
            if features.columns:
                sites = features.columns["site"]
                progress = files_done / len(paths)
                yield Batch(features.columns, len(sites), progress, partial(_locate, sites))

    def _check_any_read_is_usable(self) -> None:
        """Try files from all over the dataset, and raise InputError if none of them is usable."""
        reasons: Counter[str] = Counter()
        for path in self._probe_paths():
            reason = self.preparer(path).unusable
            if not reason:
                return
            reasons[reason] += 1
        listing = "".join(
            f"\n  {count:,}: {reason}" for reason, count in reasons.most_common(_REASONS_SHOWN)
        )
        raise InputError(
            f"No read can be used. gpushard tried {console.count(reasons.total(), 'file')} in "
            f"{self._source.plan.paths[0]}:{listing}"
        )

    def _probe_paths(self) -> Iterator[Path]:
        """Yield every file of a small dataset, or evenly spaced files of a large dataset."""
        shards = self._source.plan.shards
        file_count = sum(shard.stop - shard.start for shard in shards)
        if file_count <= _PROBED_FILES:
            indices = range(len(shards))
            files_per_shard = _PROBED_FILES
        else:
            indices = range(0, len(shards), math.ceil(len(shards) / _PROBED_SHARDS))
            files_per_shard = _PROBED_FILES // len(indices)
        for index in indices:
            paths = self._source.paths(index)
            step = math.ceil(len(paths) / files_per_shard)
            yield from paths[::step]


def _locate(sites: np.ndarray, index: int) -> str:
    """Describe the site at `index` for an error message."""
    chrom, position, _, _, read_name, _ = sites[index].decode().split("\t")
    return f"{chrom}:{position} in the read {read_name}"
