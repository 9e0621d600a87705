"""What a run imports and shows."""

import os
import pty
import re
import subprocess
import sys
from contextlib import suppress

from support.helpers import cli, rows, sh, start, write


def test_the_run_itself_never_imports_tensorflow():
    rows(), write("w.py", "f = list.copy\n")
    script = """if True:
        import gpushard, sys
        gpushard.run(input="in.txt", output="out.txt", python="w.py:f")
        print(*sys.modules)"""
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert "gpushard.runner.scheduling.pool" in loaded and "tensorflow" not in loaded


def test_a_terminal_gets_a_bar_with_the_rate_and_time_left(monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "120")
    rows()
    ours, theirs = pty.openpty()
    run = start("run -i in.txt", *sh("sleep .1; cat"), stderr=theirs)
    os.close(theirs)
    shown = b""
    with suppress(OSError):
        while chunk := os.read(ours, 4096):
            shown += chunk
    os.close(ours)
    assert run.wait() == 0
    assert re.search(rb"\d+/16 shards, [\d.]+ records/s, [\d.]+ s left", shown)


def test_a_log_gets_plain_lines_and_a_summary():
    rows()
    said = cli("run -i in.txt", *sh("sleep .4; cat"))
    assert "\x1b" not in said and "\r" not in said
    assert re.search(r"^\d+%, \d+/16 shards, [\d.]+ records/s", said, re.MULTILINE)
    assert re.search(r"starting +waiting +computing\nCPU +16 +40 ", said)
