"""Keep private what was private: a file that is replaced, and the copies of an input."""

import os
import stat
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

_ACL = "system.posix_acl_access"


def inherit(new: Path, old: Path) -> None:
    """Give a file or folder the permissions of the one that it replaces, and so for its files."""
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
        if new.stat().st_gid != status.st_gid:  # another group must not get the old one's rights
            mode &= ~stat.S_IRWXG | (mode & stat.S_IRWXO) << 3
    with suppress(OSError):  # some file systems have no permissions, and most files no ACL
        new.chmod(mode)
        os.setxattr(new, _ACL, os.getxattr(old, _ACL))


def close_like(copy: Path, originals: Iterable[Path]) -> None:
    """Take a file or folder away from the group or from others, if they cannot read an original."""
    with suppress(OSError):  # as when it belongs to someone else
        status = copy.stat()
        mode = stat.S_IMODE(status.st_mode)
        shared = {copy.resolve(), *copy.resolve().parents}
        for original in originals:
            mode &= _rights_kept(original, stat.S_IROTH, status.st_gid)
            for folder in set(original.resolve().parents).difference(shared):
                mode &= _rights_kept(folder, stat.S_IXOTH, status.st_gid)
        if mode != stat.S_IMODE(status.st_mode):
            copy.chmod(mode)


def _rights_kept(original: Path, needed: int, group: int) -> int:
    """Return a mask for a copy's mode, which shuts out whoever lacks a right on the original.

    `needed` is that right's bit for others, such as S_IROTH. `group` is the copy's.
    """
    status = original.stat()
    if status.st_mode & needed:
        return ~0
    needed_by_group = needed << 3
    if status.st_mode & needed_by_group and status.st_gid == group:
        return ~stat.S_IRWXO
    return ~(stat.S_IRWXO | stat.S_IRWXG)
