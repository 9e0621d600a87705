"""`submit` as far as it goes without Slurm."""

import pytest
from support.helpers import JOB, call, cli, rows


def test_dry_run_prints_both_scripts_and_changes_nothing():
    rows()
    flags = "--tasks 4 --account lab --sbatch=--gres=gpu:a100:1 --sbatch=--qos=long"
    shown = call(f"submit --dry-run -i in.txt -o out.txt {flags} -- cat").stdout
    _, tasks, merge = shown.split("#!/bin/bash\n")
    assert "#SBATCH --array=0-3\n" in tasks and "gpu:a100" in tasks and " -- cat &" in tasks
    assert "--account=lab" in merge and "--qos=long" in merge and "#SBATCH --gres" not in merge
    assert not JOB.exists()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--time", "4h"], "--time takes"),
        (["--memory", "lots"], "--memory takes"),
        (["--account", "a\n#SBATCH --exclusive"], "cannot be the name"),
        (["--sbatch=--array=1-9"], "decides that"),
        (["--gpus-per-task", "0"], "say --cpu"),
        (["-o", "missing/out.txt"], "does not exist"),
    ],
)
def test_bad_flags(flags, message):
    rows()
    assert message in cli("submit --dry-run --tasks 2 -i in.txt", *flags, "--", "cat", status=2)
