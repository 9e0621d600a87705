"""`submit` as far as it goes without Slurm."""

import inspect
import os
import shlex
from dataclasses import MISSING

import pytest
from support.helpers import JOB, call, cli, job_status, lines, read, rows, write

import gpushard
from gpushard.base.flags import declared
from gpushard.runner.clusters.slurm_scripts import SlurmOptions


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
        (["--gpus-per-task", "0"], "add --cpu"),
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


@pytest.mark.slow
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


def test_the_api_has_a_keyword_for_each_slurm_flag():
    parameters = inspect.signature(gpushard.submit).parameters
    for flag in declared(SlurmOptions):
        expected = inspect.Parameter.empty if flag.default is MISSING else flag.default
        assert parameters[flag.name].default in (None, expected)


def test_the_api_makes_the_scripts_that_its_advice_to_resubmit_would(capsys):
    rows()
    keywords = {"tasks": 3, "time": 90, "setup": ["true", "true 2"], "header": False, "shards": 5}
    submission = gpushard.submit(
        ["tr", "a b", "A_B"], input="in.txt", output="out.txt", dry_run=True, **keywords
    )
    assert capsys.readouterr().out == "" and not JOB.exists()
    assert submission["array_id"] is None and submission["merge_id"] is None
    advice = shlex.split(submission["merge_script"].splitlines()[-2])[2]
    arguments = shlex.split(advice.partition("&& gpushard submit ")[2])
    assert {"--no-header", "--shards=5", "--input=in.txt"} <= set(arguments)
    shown = call("submit --dry-run", *arguments).stdout
    assert shown == submission["array_script"] + "\n" + submission["merge_script"]


def test_the_api_returns_the_job_ids(monkeypatch):
    rows()
    for name in ("sbatch", "squeue", "scancel", "scontrol"):
        write(f"bin/{name}", SITE).chmod(0o755)
    monkeypatch.setenv("PATH", os.path.abspath("bin"), prepend=":")
    submission = gpushard.submit(["cat"], tasks=2, input="in.txt", output="out.txt")
    assert (submission["array_id"], submission["merge_id"]) == ("7", "8")


def test_the_api_refuses_what_the_command_lacks():
    rows()
    with pytest.raises(gpushard.Error, match="leave out gpus"):
        gpushard.submit(["cat"], tasks=2, input="in.txt", gpus=[0], dry_run=True)
    with pytest.raises(TypeError, match="task_count"):
        gpushard.submit(["cat"], tasks=2, input="in.txt", task_count=2)


@pytest.mark.parametrize(
    ("flags", "cores"),
    [
        ("", 4),
        ("--gpus-per-task 2", 8),
        ("--cpus 1", 1),
        ("--cpu 3", 3),
        ("--sbatch=--cpus-per-gpu=6", None),
        ("--sbatch=-c6", None),
    ],
)
def test_a_task_asks_for_several_cores_for_each_gpu(flags, cores):
    rows()
    script = call(f"submit --dry-run --tasks 2 -i in.txt -o out.txt {flags} -- cat").stdout
    asked = [line for line in script.splitlines() if "--cpus-per-task" in line]
    assert asked == ([f"#SBATCH --cpus-per-task={cores}"] if cores else [])


@pytest.mark.parametrize("flags", ["-i in/a.txt", "--each -i in"])
def test_there_are_shards_for_every_task_and_cores_that_slurm_refuses_are_dropped(
    flags, monkeypatch
):
    rows(1000, "in/a.txt"), rows(1000, "in/b.txt")
    sbatch = """\
        #!/bin/sh
        case "$*" in *--cpus-per-task*) exit 1;; *--test-only*) exit 0;; esac
        echo "$@" >>calls; echo 101
    """
    write("bin/sbatch", sbatch).chmod(0o755), write("bin/scontrol", "#!/bin/sh\n").chmod(0o755)
    monkeypatch.setenv("PATH", f"{os.getcwd()}/bin:{os.environ['PATH']}")
    assert "no node for tasks with 4 cores" in cli(f"submit --tasks 64 {flags} -- cat")
    assert "--array=0-63" in read("calls") and job_status()["shards"]["total"] == 256


@pytest.mark.parametrize(("queue", "cores"), [("large", 4), ("small", 3), ("large,small", 3)])
def test_a_task_asks_for_no_more_than_a_gpus_share_of_a_node(queue, cores, monkeypatch):
    rows()
    scontrol = """\
        #!/bin/sh
        echo 'NodeName=a CPUTot=64 Gres=gpu:a100:4(S:0-1) Partitions=large'
        echo 'NodeName=b CPUTot=24 Gres=gpu:1080:6,gpu:t4:2,mps:100 Partitions=all,small'
        echo 'NodeName=c CPUTot=1 Gres=(null) Partitions=large,small'
    """
    write("bin/scontrol", scontrol).chmod(0o755)
    write("bin/sbatch", '#!/bin/sh\necho "$@" >calls; echo 101\n').chmod(0o755)
    monkeypatch.setenv("PATH", f"{os.getcwd()}/bin:{os.environ['PATH']}")
    cli(f"submit --tasks 2 -i in.txt --queue {queue} -- cat")
    assert f"--cpus-per-task={cores} " in read("calls")
