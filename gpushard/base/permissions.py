"""Keep private data private when a file is replaced or an input is copied."""

import os
import stat
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

_ACL = "system.posix_acl_access"


def inherit(new: Path, old: Path) -> None:
    """Copy the group, mode and ACL of `old` to its replacement `new`. Recurse into folders."""
    if not old.exists() or old.is_dir() != new.is_dir():
        return
    if new.is_dir():
        for child in new.iterdir():
            inherit(child, old / child.name)
    status = old.stat()
    mode = stat.S_IMODE(status.st_mode)
    try:
        os.chown(new, -1, status.st_gid)
    except OSError:
        if new.stat().st_gid != status.st_gid:
            # The new file has a different group, so give that group at most the rights of "others".
            rights_of_others = mode & stat.S_IRWXO
            mode &= ~stat.S_IRWXG | (rights_of_others << 3)
    with suppress(OSError):  # some file systems have no permissions, and most files have no ACL
        new.chmod(mode)
        os.setxattr(new, _ACL, os.getxattr(old, _ACL))


def close_like(copy: Path, originals: Iterable[Path]) -> None:
    """Restrict `copy`, so that only users who can read all of the originals can access it.

    This removes the permissions of "others", and if necessary those of the group.
    """
    with suppress(OSError):  # for example, if the copy belongs to another user
        status = copy.stat()
        mode = stat.S_IMODE(status.st_mode)
        shared_folders = {copy.resolve(), *copy.resolve().parents}
        for original in originals:
            mode &= _rights_kept(original, stat.S_IROTH, status.st_gid)
            for folder in set(original.resolve().parents).difference(shared_folders):
                mode &= _rights_kept(folder, stat.S_IXOTH, status.st_gid)
        if mode != stat.S_IMODE(status.st_mode):
            copy.chmod(mode)


def _rights_kept(original: Path, needed: int, group: int) -> int:
    """Return a mask for a copy's mode that excludes whoever lacks a permission on the original.

    Args:
        original: The file that was copied, or a folder above that file.
        needed: The permission, as its bit for "others", such as S_IROTH.
        group: The ID of the copy's group.
    """
    status = original.stat()
    if status.st_mode & needed:
        return ~0
    needed_by_group = needed << 3
    if status.st_mode & needed_by_group and status.st_gid == group:
        return ~stat.S_IRWXO
    return ~(stat.S_IRWXO | stat.S_IRWXG)
