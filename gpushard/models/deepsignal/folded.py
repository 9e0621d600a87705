"""Save and load folded weights. A job's first worker folds the checkpoint for all other workers.

The file is a NumPy .npz without pickles. In addition to the weights, it has an entry named
`FOLDED_MARK`. That entry is JSON with the layout's version, the checkpoint's name and its variant.
"""

import json
import os
import zipfile
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from gpushard.base import UsageError, storage, storage_errors
from gpushard.job import Job
from gpushard.job.leases import hold_lease
from gpushard.models.deepsignal import weights
from gpushard.models.deepsignal.weights import Variant, Weights
from gpushard.models.files import FOLDED_MARK

_VERSION = 1


def load_or_fold(prefix: Path, job: Job) -> tuple[Weights, Path]:
    """Return a checkpoint's folded weights, and the file in the job folder that caches them."""
    with storage_errors(job.root):
        # Hashing the index is enough, because the index holds a checksum of every variable.
        _, index_checksum = storage.measure(Path(f"{prefix}.index"))
        path = job.folded(storage.digest([_VERSION, prefix.name, index_checksum])[:16])
        with suppress(UsageError, FileNotFoundError):
            return load(path), path
        with hold_lease(job.lock("folding"), "folding the model"):
            # Another worker may have folded the checkpoint while this worker waited.
            with suppress(UsageError, FileNotFoundError):
                return load(path), path
            folded = _fold_checkpoint(prefix)
            path.parent.mkdir(exist_ok=True)
            storage.sweep(path.parent)
            save(folded, path)
    return folded, path


def save(folded: Weights, path: Path) -> None:
    """Write folded weights to a file, atomically."""
    metadata = {"version": _VERSION, "checkpoint": folded.checkpoint, **asdict(folded.variant)}
    entries: dict[str, Any] = {FOLDED_MARK: json.dumps(metadata), **folded.arrays}
    with storage.drafting(path.parent) as temporary:
        with open(temporary, "xb") as file:
            np.savez(file, **entries)
        # The file is not synced. If it is corrupted, it fails its checksums and is made again.
        os.replace(temporary, path)


def load(path: Path) -> Weights:
    """Read folded weights. Raise UsageError if the file is damaged or is from a newer gpushard."""
    try:
        with np.load(path) as file:
            arrays = dict(file)
        metadata = json.loads(str(arrays.pop(FOLDED_MARK)))
        if metadata.pop("version") > _VERSION:
            raise UsageError(f"--model {path} was folded by a newer gpushard. Upgrade.")
        checkpoint_name = metadata.pop("checkpoint")
        return Weights(checkpoint_name, Variant(**metadata), arrays)
    except (ValueError, KeyError, TypeError, EOFError, zipfile.BadZipFile) as error:
        raise _damaged_error(path, error) from error


def _fold_checkpoint(prefix: Path) -> Weights:
    from gpushard.formats.checkpoint import Checkpoint

    try:
        checkpoint = Checkpoint(prefix)
        variant = weights.detect_variant(checkpoint.shapes)
        if variant is None:
            raise UsageError(
                f"--model {prefix} is a TensorFlow checkpoint, but not one that deepsignal "
                "0.2.0 could load; those from 0.1.6 and older name their variables differently. "
                "For another network, use --python."
            )
        return weights.fold(prefix.name, checkpoint.read, variant)
    except (IndexError, ValueError, FileNotFoundError) as error:
        raise _damaged_error(prefix, error) from error


def _damaged_error(path: Path, error: Exception) -> UsageError:
    return UsageError(f"--model {path} is damaged or incomplete: {error}. Copy it again.")
