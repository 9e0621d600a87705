"""`submit` as far as it goes without Slurm."""

import os

import pytest
from support.helpers import JOB, call, cli, lines, read, rows, write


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
        (["--sbatch=--comment='open"], "takes one option"),
        (["--merge-sbatch=--dependency=afterok:1"], "decides that"),
        (["--merge-sbatch=--qos=cpu"], "needs -o"),
        (["--gpus-per-task", "0"], "say --cpu"),
        (["-o", "missing/out.txt"], "does not exist"),
    ],
)
def test_bad_flags(flags, message):
    rows()
    assert message in cli("submit --dry-run --tasks 2 -i in.txt", *flags, "--", "cat", status=2)


def test_the_merge_can_have_options_of_its_own():
    rows()
    flags = "--sbatch=--constraint=a100 --sbatch=-qgpu --sbatch=--mail-type=END --time 9"
    words = (
        f"submit --dry-run --tasks 2 -i in.txt -o out.txt {flags} --merge-sbatch=--time=5 -- cat"
    )
    _, tasks, merge = call(words).stdout.split("#!/bin/bash\n")
    assert "a100" in tasks and "--time=5" not in tasks
    assert "#SBATCH --time=9\n#SBATCH --mail-type=END\n#SBATCH --time=5\n\n" in merge


# One script stands in for each command of a site whose jobs go to the cluster `far`.
SITE = """#!/bin/sh
    echo "${0##*/} $*" >>calls
    case "${0##*/} $*" in
        *--test-only*) ;;
        sbatch*tasks.sh) echo '7;far' ;;
        sbatch*) [ ! -e refuse ] && echo '8;far' ;;
        squeue*=far*) [ -e asked ] || { touch asked; printf 'CLUSTER: far\\n7\\n8\\n'; } ;;
    esac
"""


def test_a_job_on_another_cluster_is_awaited_and_cancelled_there(monkeypatch):
    rows()
    for name in ("sbatch", "squeue", "scancel", "scontrol"):
        write(f"bin/{name}", SITE).chmod(0o755)
    monkeypatch.setenv("PATH", os.path.abspath("bin"), prepend=":")
    submit = "submit --tasks 2 -i in.txt -o out.txt --sbatch=-Mfar --wait -- cat"
    assert call(submit, status=1).stdout == "array 7\nmerge 8\n"  # no task has run
    assert "scontrol --clusters=far show config" in lines("calls")
    assert "afterany:7,singleton --clusters=far" in read("calls")
    assert read("calls").count("squeue --clusters=far") == 3
    write("refuse", "")
    cli(submit, status=1)
    assert lines("calls")[-1] == "scancel --clusters=far 7"
