"""The paths that the tests and the benchmarks share. This module does not import pytest."""

import os
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
DATA = ROOT / "tests" / "data"
#: The public data, which are not part of the repository. docs/development.md lists their sources.
PUBLIC = Path(os.environ.get("GPUSHARD_TEST_DATA") or ROOT.parent / "shared/data").absolute()
NANOPORE = PUBLIC / "nanopore"
MAKE_CHECKPOINT = ROOT / "tests/support/make_checkpoint.py"
GPUSHARD = [sys.executable, "-P", "-m", "gpushard"]
