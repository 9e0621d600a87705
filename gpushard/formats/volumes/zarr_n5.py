"""Volumes in Zarr and N5, through TensorStore and in its order of axes."""

import errno
import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import tensorstore as ts

from gpushard.base import storage
from gpushard.formats import kinds as formats
from gpushard.formats.volumes.geometry import Box
from gpushard.formats.volumes.volume import Put, Target, Volume, as_attributes, chunks, neutral

_N5_KEYS = ("dimensions", "blockSize", "dataType", "compression", "n5")


@contextmanager
def opened(path: Path, inner: str | None) -> Iterator[Volume]:
    if formats.of_folder(path) is formats.named("n5"):
        saved = storage.read_json(path / "attributes.json")
        driver, attributes = "n5", {key: saved[key] for key in saved if key not in _N5_KEYS}
    elif (path / "zarr.json").exists():
        driver, attributes = "zarr3", storage.read_json(path / "zarr.json").get("attributes", {})
    else:
        own = path / ".zattrs"
        driver, attributes = "zarr", storage.read_json(own) if own.exists() else {}
    volume = ts.open(_spec(driver, path), read=True).result()
    yield Volume(
        volume.shape,
        volume.dtype.numpy_dtype,
        lambda slices: volume[slices].read().result(),
        neutral(attributes, driver=driver),
        files=partial(_files, volume.shape, volume.chunk_layout.write_chunk.shape),
    )


@contextmanager
def created(path: Path, format: str, target: Target) -> Iterator[Put]:
    driver = (
        "zarr3" if (format, target.metadata.native.get("driver")) == ("zarr", "zarr3") else format
    )
    attributes = json.loads(json.dumps(as_attributes(target.metadata), default=_plain))
    dtype = np.dtype(np.uint8) if format == "n5" and target.dtype == bool else target.dtype
    own = {
        "n5": {key: value for key, value in attributes.items() if key not in _N5_KEYS},
        "zarr3": {"attributes": attributes, "codecs": [{"name": "zstd"}]},
        "zarr": {},
    }
    with _writable():
        volume = ts.open(
            {**_spec(driver, path), "metadata": own[driver]},
            create=True,
            dtype=dtype,
            shape=target.shape,
            fill_value=None if driver == "n5" else dtype.type(0),
            chunk_layout=ts.ChunkLayout(chunk_shape=chunks(target)),
            context=ts.Context({"file_io_sync": False}),  # `merge` syncs them all at the end
        ).result()
    if driver == "zarr" and attributes:
        (path / ".zattrs").write_text(json.dumps(attributes))

    def put(box: Box, array: Any) -> None:
        with _writable():
            volume[box.slices].write(array.astype(dtype, copy=False)).result()

    yield put


def _files(shape: Sequence[int], chunk: Sequence[int], slices: tuple[slice, ...]) -> Iterator[Path]:
    """The metadata, and the chunks that a part touches, in each way that they may be named."""
    yield from map(Path, (".zarray", "zarr.json", "attributes.json"))
    spans = [(one.start, one.stop) for one in slices] + [(0, size) for size in shape[len(slices) :]]
    ranges = (
        range(a // size, (b - 1) // size + 1) for (a, b), size in zip(spans, chunk, strict=True)
    )
    for position in product(*ranges):
        words = list(map(str, position))
        yield from (Path(mark.join(key)) for mark in "./" for key in (words, ["c", *words]))


def _spec(driver: str, path: Path) -> dict[str, Any]:
    return {"driver": driver, "kvstore": {"driver": "file", "path": f"{path}/"}}


def _plain(value: Any) -> Any:
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    return value.tolist() if hasattr(value, "tolist") else str(value)


@contextmanager
def _writable() -> Iterator[None]:
    try:
        yield
    except ValueError as error:  # TensorStore's one exception
        reason = str(error).partition(" [")[0]
        raise OSError(
            errno.ENOSPC if "RESOURCE_EXHAUSTED" in reason else errno.EIO, reason
        ) from error
