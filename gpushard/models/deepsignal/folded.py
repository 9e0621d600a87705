"""A folded model as a file. A job's first worker makes it from the checkpoint, for all the others.

It is NumPy's .npz, without pickles. Beside the weights it has the entry `FOLDED_MARK`, which is
JSON with the version of this layout, the checkpoint's name and its variant.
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
from gpushard.job.leases import taking_turns
from gpushard.models.deepsignal import weights
from gpushard.models.deepsignal.weights import Variant, Weights
from gpushard.models.files import FOLDED_MARK

_VERSION = 1


def of_checkpoint(prefix: Path, job: Job) -> tuple[Weights, Path]:
    """The checkpoint's folded weights, and the file in the job folder that holds them."""
    with storage_errors(job.root):
        # The index has a checksum of every variable.
        _, index = storage.measure(Path(f"{prefix}.index"))
        path = job.folded(storage.digest([_VERSION, prefix.name, index])[:16])
        with suppress(UsageError, FileNotFoundError):
            return load(path), path
        with taking_turns(job.lock("folding"), "folding the model"):
            with suppress(UsageError, FileNotFoundError):
                return load(path), path
            folded = _fold(prefix)
            path.parent.mkdir(exist_ok=True)
            storage.sweep(path.parent)
            save(folded, path)
    return folded, path


def save(folded: Weights, path: Path) -> None:
    about = {"version": _VERSION, "checkpoint": folded.checkpoint, **asdict(folded.variant)}
    entries: dict[str, Any] = {FOLDED_MARK: json.dumps(about), **folded.arrays}
    with storage.drafting(path.parent) as draft:
        with open(draft, "xb") as file:
            np.savez(file, **entries)
        os.replace(draft, path)  # not synced, as a torn file fails its checksums and is made again


def load(path: Path) -> Weights:
    try:
        with np.load(path) as file:
            arrays = dict(file)
        about = json.loads(str(arrays.pop(FOLDED_MARK)))
        if about.pop("version") > _VERSION:
            raise UsageError(f"--model {path} was folded by a newer gpushard. Upgrade.")
        return Weights(about.pop("checkpoint"), Variant(**about), arrays)
    except (ValueError, KeyError, TypeError, EOFError, zipfile.BadZipFile) as error:
        raise _damaged(path, error) from error


def _fold(prefix: Path) -> Weights:
    from gpushard.formats.checkpoint import Checkpoint

    try:
        checkpoint = Checkpoint(prefix)
        variant = weights.variant_of(checkpoint.shapes)
        if variant is None:
            raise UsageError(
                f"--model {prefix} is a TensorFlow checkpoint, but not one that deepsignal "
                "0.2.0 could load; those from 0.1.6 and older name their variables differently. "
                "For another network, use --python."
            )
        return weights.fold(prefix.name, checkpoint.read, variant)
    except (IndexError, ValueError, FileNotFoundError) as error:
        raise _damaged(prefix, error) from error


def _damaged(path: Path, error: Exception) -> UsageError:
    return UsageError(f"--model {path} is damaged or incomplete: {error}. Copy it again.")
