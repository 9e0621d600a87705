"""Find a model's folder or archive, and read its configuration. It imports nothing heavy."""

import json
import math
import tarfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

from gpushard.base import UsageError, console, storage
from gpushard.formats import format_table
from gpushard.formats.volumes.geometry import TileRequirements
from gpushard.models.files import Model

CONFIG, NORM = "config.json", "norm.json"
_WEIGHTS = (".h5", ".hdf5")
_MOST_MEMBERS = 1000
_MOST_BYTES = 2 << 30  # of an archive, once it is unpacked
_MOST_JSON_BYTES = 1 << 20
_MAPS_AT_ONCE = 10  # of the first level's size, with room for the library's workspace
_OTHERS = {
    "n_rays": "it is StarDist's, whose labels need that package. See its recipe in docs/recipes.md",
    "proj_axis": "it is a projection model, which gpushard cannot build. Use --python",
    "denoiseg_alpha": "it is DenoiSeg's, which gpushard cannot build. Use --python",
}


@dataclass(frozen=True)
class Config:
    axes: str  # without the channels, in the network's order
    channels_in: int
    channels_out: int
    depth: int
    kernel: int
    filters: int
    residual: bool
    activation: str
    blurs: bool = False
    means: list[float] | None = None  # of the training data; without them, percentiles normalise
    deviations: list[float] | None = None
    averages: bool = False  # whether several volumes are restored apart and averaged, as halves

    @property
    def align(self) -> int:
        return 1 << self.depth

    @property
    def reach(self) -> int:
        """How far beyond a block of `align` voxels its results look."""
        return (self.kernel - 1) * (3 * self.align - 2) + 2 * (self.align - 1) * self.blurs

    @property
    def needs(self) -> TileRequirements:
        halo, memory = self.reach + min(2, self.align - 1), 4 * _MAPS_AT_ONCE * self.filters
        return TileRequirements(self.axes, self.channels_in, halo, self.align, memory)


@dataclass(frozen=True)
class CareModel:
    config: Config
    weights: bytes


def find(path: Path) -> list[Model]:
    """`path` is a folder, its configuration, one of its weights files, or an archive."""
    if path.is_file() and format_table.of_file(path) is format_table.TAR:
        return [Model(path, [path])]
    is_weights = path.is_file() and path.suffix in _WEIGHTS
    folder = path.parent if is_weights or path.name == CONFIG else path
    saved = {}
    with suppress(OSError, ValueError, TypeError):
        if (folder / CONFIG).stat().st_size < _MOST_JSON_BYTES:
            saved = dict(json.loads((folder / CONFIG).read_bytes()))
    if "n_dim" not in saved or not saved.keys() & {"unet_n_depth", *_OTHERS}:
        return []
    times = {file.name: file.stat().st_mtime for file in folder.iterdir() if file.is_file()}
    weights = path.name if is_weights else _newest_weights(times)
    files = [folder / name for name in (weights, CONFIG, NORM) if name and name in times]
    fault = next((text for key, text in _OTHERS.items() if key in saved), None)
    return [Model(folder, files, fault or (None if weights else "it holds no weights, as .h5"))]


def read(model: Model, *, with_weights: bool = True) -> CareModel:
    try:
        if model.path.is_dir():
            files = {file.name: file.read_bytes() for file in model.files[not with_weights :]}
            weights = files.get(model.files[0].name, b"")
        else:
            files, weights = _unpacked(model.path)
        norm = json.loads(files[NORM]) if NORM in files else None
        return CareModel(_config(json.loads(files[CONFIG]), norm), weights)
    except (
        tarfile.TarError,
        EOFError,
        zlib.error,
        ValueError,
        LookupError,
        TypeError,
        OSError,
    ) as error:
        if getattr(error, "errno", None):
            raise
        cause = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise UsageError(
            f"--model {model.path} is not a whole CARE or Noise2Void model: {cause}."
        ) from None


def needs(model: Model) -> TileRequirements:
    return read(model, with_weights=False).config.needs


def _newest_weights(times: Mapping[str, float]) -> str | None:
    """As CSBDeep chooses: the newest with "best" in its name, or else the newest."""
    names = [name for name in times if name.endswith(_WEIGHTS) and not name.startswith(".")]
    return max(names, key=lambda name: ("best" in name, times[name], name), default=None)


def _unpacked(path: Path) -> tuple[dict[str, bytes], bytes]:
    """Only into memory, and only the JSON and the weights. The history is a pickle."""
    with tarfile.open(path) as archive:
        members = {PurePosixPath(member.name): member for member in _members(archive)}
        folders = [name.parent for name in members if name.name == CONFIG]
        if len(folders) != 1:
            raise ValueError(f"it holds {console.count(len(folders), 'folder')} with a {CONFIG}")
        own = {name.name: member for name, member in members.items() if name.parent == folders[0]}
        if not (weights := _newest_weights({name: one.mtime for name, one in own.items()})):
            raise ValueError("it holds no weights, as .h5")
        files = {}
        for name in sorted(own.keys() & {CONFIG, NORM, weights}, key=lambda name: own[name].offset):
            file = archive.extractfile(own[name])
            assert file
            files[name] = file.read(None if name == weights else _MOST_JSON_BYTES)  # type: ignore[arg-type]
        _read_to_end(archive)
    return files, files[weights]


def _read_to_end(archive: tarfile.TarFile) -> None:
    """gzip compares its checksum only at the end of the file, which tarfile never reaches."""
    assert archive.fileobj
    while archive.fileobj.read(storage.CHUNK):
        if archive.fileobj.tell() > 2 * _MOST_BYTES:
            raise ValueError("it is over the limit of 2 GiB")


def _members(archive: tarfile.TarFile) -> Iterator[tarfile.TarInfo]:
    for number, member in enumerate(archive):
        if number >= _MOST_MEMBERS or member.offset_data + member.size > _MOST_BYTES:
            raise ValueError(f"it is over the limit of {_MOST_MEMBERS:,} files or 2 GiB")
        if member.isreg():  # links are never followed
            yield member


def _config(saved: dict[str, Any], norm: dict[str, Any] | None) -> Config:
    if fault := next((text for key, text in _OTHERS.items() if key in saved), None):
        raise ValueError(fault)
    axes = saved["axes"].upper().replace("C", "").replace("S", "")
    if len(axes) != saved["n_dim"] or len(axes) not in (2, 3) or not 0 < saved["unet_n_depth"] < 10:
        raise ValueError(f"its axes {saved['axes']} or its depth make no sense")
    given, channels = norm or saved, saved["n_channel_in"]
    means, deviations = (_numbers(given.get(f"{key}s", given.get(key))) for key in ("mean", "std"))
    if (
        bool(means) != bool(deviations)
        or (norm is not None and not means)
        or 0 in (deviations or ())
    ):
        raise ValueError("its mean or its deviation is missing")
    return Config(
        axes,
        channels,
        saved.get("n_channel_out", channels),
        saved["unet_n_depth"],
        saved["unet_kern_size"],
        saved["unet_n_first"],
        saved.get("unet_residual", False),
        saved.get("unet_last_activation", "linear"),
        saved.get("blurpool", False),
        means,
        deviations,
        averages=norm is not None,
    )


def _numbers(value: Any) -> list[float] | None:
    """Noise2Void saves them as text."""
    if value is None:
        return None
    numbers = [float(one) for one in (value if isinstance(value, list) else [value])]
    if not all(map(math.isfinite, numbers)):
        raise ValueError("its mean or its deviation is not a number")
    return numbers
