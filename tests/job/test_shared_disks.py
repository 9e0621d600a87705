"""NFS's ways, simulated: writes that it holds back, stale handles, and no fallocate."""

import builtins
import errno
import io
import os
from collections import Counter
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
from support.helpers import JOB, cli, job_status, read, result_of, rows

from gpushard.base import storage
from gpushard.formats.volumes import raw
from gpushard.job import leases
from gpushard.job.leases import Lease


def test_a_new_marker_is_sent_to_the_server_at_once(monkeypatch):
    sent = []
    monkeypatch.setattr(storage, "fresh_stat", lambda path: sent.append(path.read_bytes()))
    lease = Lease(Path("marker"))
    assert lease.try_acquire() and sent == [Path("marker").read_bytes()] != [b""]
    lease.release()


def test_a_marker_that_looks_empty_gets_a_whole_lease(monkeypatch):
    clock = Mock()
    monkeypatch.setattr(leases, "time", clock)
    Path("marker").touch()
    lease, taken = Lease(Path("marker")), []
    for now in (0, 3, 29, 31):
        clock.monotonic.return_value = now
        taken.append(lease.try_acquire())
    assert taken == [False, False, False, True]
    lease.release()


def test_a_stale_handle_is_looked_up_again(monkeypatch):
    data = rows()
    cli("run -i in.txt --shards 3 -- cat")
    result_of(1).unlink()
    looks = Counter()

    def stale_once(real):
        def look(path, *more, **options):
            name = str(path)
            writes = more and isinstance(more[0], str) and "r" not in more[0]
            if JOB.name in name and name.endswith(".json") and not writes:
                looks[name] += 1
                if looks[name] % 2:
                    raise OSError(errno.ESTALE, os.strerror(errno.ESTALE), name)
            return real(path, *more, **options)

        return look

    for module, name in ((io, "open"), (builtins, "open"), (os, "open"), (os, "stat")):
        monkeypatch.setattr(module, name, stale_once(getattr(module, name)))
    assert "2 of 3 shards are done" in cli("run -o out.txt")
    assert read("out.txt") == data and job_status()["state"] == "done"
    assert {Path(name).parent.name for name in looks} >= {"generations", "1", JOB.name}


def test_a_stale_claim_is_only_not_to_be_had_just_now(monkeypatch):
    lease = Lease(Path("marker"))
    with monkeypatch.context() as patch:
        patch.setattr(os, "open", Mock(side_effect=OSError(errno.ESTALE, "Stale file handle")))
        assert not lease.try_acquire()
    assert lease.try_acquire()
    lease.release()


def test_without_fallocate_a_volume_is_written_once_and_must_fit(monkeypatch):
    library = Mock(**{"CDLL().fallocate.return_value": -1, "get_errno": lambda: errno.EOPNOTSUPP})
    monkeypatch.setattr(storage, "ctypes", library)
    (path := Path("volume")).touch()
    raw.writer(path, 0, (1000, 1000), np.uint8)
    assert path.stat().st_size == 10**6 and path.stat().st_blocks == 0
    with pytest.raises(OSError, match="No space"):
        raw.writer(path, 0, (10**8, 10**8), np.uint8)
