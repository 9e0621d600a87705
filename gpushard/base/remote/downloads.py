"""The private folder into which a worker's process downloads the objects of its current shards."""

from pathlib import Path

from gpushard.base import storage
from gpushard.base.errors import StorageError
from gpushard.base.remote.files import RemoteFile

_folder: Path | None = None


def folder_beside(scratch: Path) -> Path:
    """Return the folder for the downloads of the worker that has this scratch folder."""
    return scratch.with_name(f"{scratch.name}-objects")


def use_folder(path: Path) -> None:
    """Set the folder for this process. The caller must see to its removal."""
    global _folder
    _folder = path


def folder() -> Path:
    """Return the folder, which is created only by the first download."""
    assert _folder, "only a worker's process downloads objects"
    return _folder


def fetch(file: RemoteFile, path: Path) -> None:
    """Download an object to a path within the folder, unless that has been done already."""
    try:
        if not path.exists():
            folder().mkdir(mode=0o700, exist_ok=True)
            path.parent.mkdir(parents=True, exist_ok=True)
            with storage.drafting(folder()) as draft:
                file.download(draft)
                draft.rename(path)
    except OSError as error:
        raise StorageError(
            f"Cannot download {file} into {folder().parent}: {error}. Use --scratch to choose a "
            "folder with more space, or split into smaller shards."
        ) from error
