"""Find a model's folder or archive, and read its configuration, without any heavy library."""

import json
import math
import tarfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from gpushard.base import UsageError, console, storage
from gpushard.base.json_types import JsonObject
from gpushard.formats import format_table
from gpushard.formats.volumes.geometry import TileRequirements
from gpushard.models.files import ModelFiles

CONFIG = "config.json"
#: The file in which cryoCARE saves the mean and standard deviation of the training data.
NORM = "norm.json"
_WEIGHTS_SUFFIXES = (".h5", ".hdf5")
_MAX_ARCHIVE_MEMBERS = 1000
_MAX_UNPACKED_BYTES = 2 << 30
_MAX_JSON_BYTES = 1 << 20
#: A valid depth is below this number.
_DEPTH_LIMIT = 10
#: The network's peak memory, as a multiple of the first level's feature maps. This allows for the
#: runtime's workspace.
_MAPS_AT_ONCE = 10
_FLOAT32_BYTES = 4
#: Related kinds of model that cannot be run. Each entry maps a key that only that kind's
#: configuration has to the reason.
_UNSUPPORTED = {
    "n_rays": (
        "it is a StarDist model, which needs the stardist package to make labels. See its recipe "
        "in docs/recipes.md"
    ),
    "proj_axis": "it is a projection model, which gpushard cannot build. Use --python",
    "denoiseg_alpha": "it is a DenoiSeg model, which gpushard cannot build. Use --python",
}
_READ_ERRORS = (tarfile.TarError, EOFError, zlib.error, ValueError, LookupError, TypeError, OSError)


@dataclass(frozen=True)
class Config:
    """The architecture of a U-Net, and how its input is normalised."""

    #: The axes other than the channels, in the network's order, such as "ZYX".
    axes: str
    channels_in: int
    channels_out: int
    #: The number of times that the network halves the resolution.
    depth: int
    #: The side of each convolution's kernel.
    kernel: int
    #: The number of filters at the first level.
    filters: int
    #: Whether the input is added to the network's output.
    residual: bool
    #: The name of the last activation.
    activation: str
    #: Whether the network blurs while it pools, as Noise2Void 2 does.
    blurs: bool = False
    #: The mean of each channel of the training data. If None, percentiles normalise the input.
    means: list[float] | None = None
    #: The standard deviation of each channel of the training data.
    deviations: list[float] | None = None
    #: Whether several volumes are restored separately and then averaged, as cryoCARE does with the
    #: two halves of a tomogram.
    averages: bool = False

    @property
    def align(self) -> int:
        """The number that each side of the network's input must be a multiple of."""
        return 1 << self.depth

    @property
    def reach(self) -> int:
        """How many voxels beyond an aligned block can affect the results within that block."""
        reach = (self.kernel - 1) * (3 * self.align - 2)
        if self.blurs:
            reach += 2 * (self.align - 1)
        return reach

    @property
    def tile_requirements(self) -> TileRequirements:
        """How the input must be tiled for this network."""
        halo = self.reach + min(2, self.align - 1)
        voxel_bytes = _FLOAT32_BYTES * _MAPS_AT_ONCE * self.filters
        return TileRequirements(self.axes, self.channels_in, halo, self.align, voxel_bytes)


@dataclass(frozen=True)
class CareModel:
    """The contents of a model's folder or archive."""

    config: Config
    weights: bytes  # The content of the HDF5 file.


def find(path: Path) -> list[ModelFiles]:
    """Find a model, given its folder, its config.json, a file of its weights, or a tar archive.

    For a folder, the first of the model's files is the file of weights.
    """
    if path.is_file() and format_table.detect_file(path) is format_table.TAR:
        return [ModelFiles(path, [path])]
    is_weights = path.is_file() and path.suffix in _WEIGHTS_SUFFIXES
    folder = path.parent if is_weights or path.name == CONFIG else path
    saved = {}
    with suppress(OSError, ValueError, TypeError):
        if (folder / CONFIG).stat().st_size < _MAX_JSON_BYTES:
            saved = dict(json.loads((folder / CONFIG).read_bytes()))
    fault = _unsupported_reason(saved)
    is_recognised = "n_dim" in saved and ("unet_n_depth" in saved or fault is not None)
    if not is_recognised:
        return []
    mtimes = {file.name: file.stat().st_mtime for file in folder.iterdir() if file.is_file()}
    weights_name = path.name if is_weights else _choose_weights(mtimes)
    if not fault and not weights_name:
        fault = "it holds no weights in an .h5 file"
    files = [folder / name for name in (weights_name, CONFIG, NORM) if name and name in mtimes]
    return [ModelFiles(folder, files, fault)]


def read(model: ModelFiles, *, with_weights: bool = True) -> CareModel:
    """Read a model. If `with_weights` is False, the weights may be left empty to save time."""
    try:
        if model.path.is_dir():
            weights_file, *json_files = model.files
            weights = weights_file.read_bytes() if with_weights else b""
            contents = {file.name: file.read_bytes() for file in json_files}
        else:
            contents, weights = _read_archive(model.path)
        norm = json.loads(contents[NORM]) if NORM in contents else None
        return CareModel(_parse_config(json.loads(contents[CONFIG]), norm), weights)
    except _READ_ERRORS as error:
        if getattr(error, "errno", None):
            raise  # The file system is at fault, and not the model.
        cause = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise UsageError(
            f"--model {model.path} is not a complete CARE or Noise2Void model: {cause}."
        ) from None


def read_tile_requirements(model: ModelFiles) -> TileRequirements:
    """Return how the model's input must be tiled."""
    return read(model, with_weights=False).config.tile_requirements


def _unsupported_reason(saved: JsonObject) -> str | None:
    return next((reason for key, reason in _UNSUPPORTED.items() if key in saved), None)


def _choose_weights(mtimes: Mapping[str, float]) -> str | None:
    """Choose as CSBDeep does: the newest file with "best" in its name, or else the newest file."""
    names = [
        name for name in mtimes if name.endswith(_WEIGHTS_SUFFIXES) and not name.startswith(".")
    ]
    return max(names, key=lambda name: ("best" in name, mtimes[name], name), default=None)


def _read_archive(path: Path) -> tuple[dict[str, bytes], bytes]:
    """Return the contents of an archive's JSON files by name, and the weights.

    Nothing is extracted to disk. The training history is never read, because it is a pickle.
    """
    with tarfile.open(path) as archive:
        all_members = {PurePosixPath(member.name): member for member in _regular_members(archive)}
        folders = [name.parent for name in all_members if name.name == CONFIG]
        if len(folders) != 1:
            raise ValueError(f"it holds {console.count(len(folders), 'folder')} with a {CONFIG}")
        members = {
            name.name: member for name, member in all_members.items() if name.parent == folders[0]
        }
        weights_name = _choose_weights({name: member.mtime for name, member in members.items()})
        if not weights_name:
            raise ValueError("it holds no weights in an .h5 file")
        contents = {}
        needed = members.keys() & {CONFIG, NORM, weights_name}
        for name in sorted(needed, key=lambda name: members[name].offset):
            file = archive.extractfile(members[name])
            assert file
            contents[name] = file.read() if name == weights_name else file.read(_MAX_JSON_BYTES)
        _read_to_end(archive)
    weights = contents.pop(weights_name)
    return contents, weights


def _read_to_end(archive: tarfile.TarFile) -> None:
    """Read the rest of the file, so that gzip verifies its checksum. tarfile stops earlier."""
    assert archive.fileobj
    while archive.fileobj.read(storage.CHUNK):
        if archive.fileobj.tell() > 2 * _MAX_UNPACKED_BYTES:
            raise ValueError("it is over the limit of 2 GiB")


def _regular_members(archive: tarfile.TarFile) -> Iterator[tarfile.TarInfo]:
    """Yield the regular files, so that no link is followed. Raise if the archive is too large."""
    for number, member in enumerate(archive):
        member_end = member.offset_data + member.size
        if number >= _MAX_ARCHIVE_MEMBERS or member_end > _MAX_UNPACKED_BYTES:
            raise ValueError(f"it is over the limit of {_MAX_ARCHIVE_MEMBERS:,} files or 2 GiB")
        if member.isreg():
            yield member


def _parse_config(saved: JsonObject, norm: JsonObject | None) -> Config:
    """Validate and convert the contents of config.json, and of norm.json if that file exists."""
    if reason := _unsupported_reason(saved):
        raise ValueError(reason)
    axes = saved["axes"].upper().replace("C", "").replace("S", "")  # Drop channels and samples.
    has_valid_axes = len(axes) == saved["n_dim"] and len(axes) in (2, 3)
    if not has_valid_axes or not 0 < saved["unet_n_depth"] < _DEPTH_LIMIT:
        raise ValueError(f"its axes {saved['axes']} or its depth are invalid")
    channels: int = saved["n_channel_in"]
    statistics = norm or saved
    means = _parse_numbers(statistics.get("means", statistics.get("mean")))
    deviations = _parse_numbers(statistics.get("stds", statistics.get("std")))
    needs_statistics = bool(means or deviations) or norm is not None
    if needs_statistics and (not means or not deviations or 0 in deviations):
        raise ValueError("its mean or its deviation is missing")
    return Config(
        axes=axes,
        channels_in=channels,
        channels_out=saved.get("n_channel_out", channels),
        depth=saved["unet_n_depth"],
        kernel=saved["unet_kern_size"],
        filters=saved["unet_n_first"],
        residual=saved.get("unet_residual", False),
        activation=saved.get("unet_last_activation", "linear"),
        blurs=saved.get("blurpool", False),
        means=means,
        deviations=deviations,
        averages=norm is not None,
    )


def _parse_numbers(value: list[float | str] | float | str | None) -> list[float] | None:
    """Convert a number or a list of numbers to a list of floats. Noise2Void saves them as text."""
    if value is None:
        return None
    items = value if isinstance(value, list) else [value]
    numbers = [float(item) for item in items]
    if not all(map(math.isfinite, numbers)):
        raise ValueError("its mean or its deviation is not a number")
    return numbers
