"""Inputs and workers that are no longer the ones that the results came from."""

import os
import shutil

import pytest
from support.helpers import JOB, cli, job_status, lines, read, rows, sh, write


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda data: data + "more\n", "size was 360 bytes and is now 365"),
        (lambda data: data.replace("row00020", "ROW00020"), "content differs"),
    ],
)
def test_a_changed_input_is_refused_even_with_accept_input(change, message):
    data = rows()
    cli("split in.txt")
    write("in.txt", change(data))
    assert message in cli("run -- cat", status=2)
    assert message in cli("run --accept-input -- cat", status=2)


def test_a_touched_or_copied_input_can_be_accepted():
    data = rows()
    cli("split in.txt")
    os.utime("in.txt", (1, 1))
    assert "--accept-input" in cli("run -- cat", status=2)
    cli("run --accept-input -- cat")
    shutil.copy("in.txt", "copy.txt"), os.remove("in.txt")
    assert "is gone" in cli("run --restart", status=2)
    cli("run -i copy.txt --accept-input --restart")
    cli("run -o out.txt")
    assert read("out.txt") == data


def test_an_input_that_changes_during_the_run_stops_it():
    rows()
    said = cli("run -i in.txt -o out.txt", *sh("cat; [ $1 != 3 ] || echo x >>in.txt"), status=2)
    assert "changed after it was split" in said
    assert job_status()["shards"]["done"] == 3


@pytest.mark.parametrize(
    ("worker", "changed"),
    [
        (["--", "sh", "tool.sh"], "tool.sh"),
        (["--", "sh", "-c", "sh tool.sh | cat"], "tool.sh"),
        (["--python", "w.py:f"], "w.py"),
        (["--track", "weights", "--", "cat"], "weights/layer"),
    ],
)
def test_a_changed_script_or_tracked_file_is_refused(worker, changed):
    rows()
    write("tool.sh", "cat\n"), write("w.py", "f = list.copy\n"), write("weights/layer", "1\n")
    cli("run -i in.txt --shards 2", *worker)
    os.utime(changed, (1, 1))
    cli("run")
    write(changed, read(changed) + "# edited\n")
    said = cli("run", status=2)
    assert "content of" in said and "--restart" in said and "--keep-results" in said


def test_a_script_that_changes_during_the_run_stops_it():
    rows(), write("tool.sh", "cat; [ $1 != 2 ] || echo '#' >>tool.sh\n")
    assert "changed during the run" in cli("run -i in.txt -- sh tool.sh {shard}", status=2)


def test_logs_devices_and_limits_may_change_freely(two_gpus):
    rows()
    cli("run -i in.txt --cpu 1 -- tee -a tool.log")
    said = cli("run --gpus 0,1 --batch-size 5 --stall-timeout 9 --retries 1 -- tee -a tool.log")
    assert "Nothing to run" in said


def test_restart_discards_the_results():
    data = rows()
    cli("run -i in.txt -o out.txt -- cat")
    assert "the command was 'cat'" in cli("run -- tr a-z A-Z", status=2)
    cli("run --restart -- no-such-tool", status=2)
    assert job_status()["state"] == "done"  # a mistyped restart loses nothing
    cli("run --restart -o out.txt -- tr a-z A-Z")
    assert read("out.txt") == data.upper()
    assert len(list(JOB.glob("results/*"))) == 1


def test_keep_results_goes_on_and_is_remarked():
    rows(4)
    cli("run -i in.txt", *sh("[ $1 -lt 2 ] && cat"), status=1)
    cli("run --keep-results -- tr a-z A-Z")
    assert "shards 0-1 come from an earlier worker" in cli("merge -o out.txt")
    assert "--keep-results" in job_status()["notes"][0]
    assert lines("out.txt") == ["row00000", "row00001", "ROW00002", "ROW00003"]


def test_a_worker_with_no_results_is_replaced_without_asking():
    data = rows()
    cli("run -i in.txt -- false", status=1)
    cli("run -o out.txt -- cat")
    assert read("out.txt") == data


def test_the_last_worker_resumes_in_its_own_directory():
    data = rows()
    write("tool.sh", "[ $1 -lt 15 -o -e mended ] && cat\n")
    cli("run -i in.txt -- sh tool.sh {shard}", status=1)
    write("mended", ""), os.mkdir("elsewhere")
    assert "sh tool.sh" in cli("run --job ../gpushard-job -o out.txt", cwd="elsewhere")
    assert read("elsewhere/out.txt") == data


def test_a_damaged_or_newer_plan():
    rows()
    cli("split in.txt")
    sound = read(JOB / "plan.json")
    for text, message in [
        (sound[:100], "damaged"),
        ("[]", "damaged"),
        (sound.replace("[0, 0, ", "[0, 9, "), "damaged"),
        (sound.replace('"format": 1', '"format": 99'), "newer gpushard"),
    ]:
        write(JOB / "plan.json", text)
        for command in ("run -- cat", "merge -o out.txt", "status"):
            assert message in cli(command, status=2)
