"""Copy remote inputs into the job folder, if their format's library needs a file on a disk."""

import shutil
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from gpushard.base import StorageError, console
from gpushard.base.remote import files, stores
from gpushard.base.remote.files import RemoteFile, RemoteFolder
from gpushard.formats import inspection
from gpushard.job import Plan, inputs
from gpushard.splitter.input_names import NamedInput


def fetch(names: Sequence[NamedInput], folder: Path) -> list[NamedInput]:
    """Copy the remote inputs into `folder`, and return the inputs with the copies instead."""
    local_names = []
    downloads: list[tuple[RemoteFile, Path]] = []
    for number, named in enumerate(names):
        if named.remote is None:
            local_names.append(named)
            continue
        copy = files.local_path_for(folder / f"copy-{number}", named.remote, named.path.name)
        local_names.append(replace(named, path=copy, remote=None))
        downloads += _downloads_for(named.remote, copy)
    size = sum(file.stamp.size for file, _ in downloads)
    remote_names = console.excerpt(", ".join(str(named) for named in names if named.remote), 400)
    folder.mkdir(parents=True, exist_ok=True)
    if size > (free := shutil.disk_usage(folder).free):
        raise StorageError(
            f"A copy of {remote_names} needs {console.size(size)} in the job folder, but only "
            f"{console.size(free)} are free. Choose a larger disk with --job."
        )
    console.notice(
        f"Copying {remote_names} ({console.size(size)}) into the job folder, once, because this "
        "format cannot be read by range."
    )
    stores.for_each(lambda download: download[0].download(download[1]), downloads)
    for named in local_names:
        inspection.check(named.path)
    return local_names


def _downloads_for(remote: RemoteFile | RemoteFolder, copy: Path) -> list[tuple[RemoteFile, Path]]:
    if isinstance(remote, RemoteFile):
        return [(remote, copy)]
    return [
        (remote.file(path), files.local_path_for(copy, remote, path)) for path in remote.objects
    ]


def with_origins(plan: Plan, names: Sequence[NamedInput]) -> Plan:
    """Return a plan that was made from copies, with the URL and version of each original."""
    entries = list(plan.inputs)
    for number, named in enumerate(names):
        if named.remote:
            version = inputs.version_of(named.remote)
            entries[number] = replace(entries[number], url=str(named), version=version)
    return replace(plan, inputs=tuple(entries))
