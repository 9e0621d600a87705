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
        for original in originals:
            theirs = original.stat()
            if theirs.st_mode & stat.S_IROTH:
                continue
            mode &= ~stat.S_IRWXO
            if not theirs.st_mode & stat.S_IRGRP or theirs.st_gid != status.st_gid:
                mode &= ~stat.S_IRWXG
        if mode != stat.S_IMODE(status.st_mode):
            copy.chmod(mode)
