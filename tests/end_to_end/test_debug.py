"""--debug, driven through a real terminal."""

import os
import shlex
import sys

import pexpect
import pytest
from support.helpers import JOB, PATIENCE, cli, rows, tree, write
from support.places import GPUSHARD

WORKER = """
    import os
    def stop(value):
        print("seen", value, "on", repr(os.environ["CUDA_VISIBLE_DEVICES"]))
        breakpoint()
        return value
    def f(batch):
        return stop(batch)
    def same(batch):
        return batch
    def inner(batch):
        return 1 / 0
    def fails(batch):
        print("called")
        return inner(batch)
"""
COMMAND = f"{sys.executable} -B -c " + shlex.quote(
    "import w, sys; open(sys.argv[2], 'w').write(w.stop(open(sys.argv[1]).read()))"
)


def in_terminal(flags):
    program, *arguments = map(str, GPUSHARD)
    words = [*arguments, "run", "--debug", *shlex.split(flags)]
    return pexpect.spawn(program, words, timeout=PATIENCE, encoding="utf-8")


def exit_status(terminal):
    terminal.expect(pexpect.EOF)
    terminal.wait()
    return terminal.exitstatus


@pytest.mark.parametrize(
    "worker",
    [
        "--python w.py:f",
        f"--python w.py:f --interpreter {sys.executable}",
        "--prepare w.py:stop --python w.py:same",
        f"-- {COMMAND} {{input}} {{output}}",
    ],
    ids=["worker", "interpreter", "preparer", "command"],
)
def test_a_breakpoint_is_reached_and_nothing_is_published(two_gpus, worker):
    rows(), write("w.py", WORKER)
    terminal = in_terminal(f"-i in.txt -o out.txt --gpus 1 --shard-records 1 {worker}")
    terminal.expect("seen .*row00000")
    terminal.expect_exact("(Pdb)")
    assert ("on ''" if "--prepare" in worker else "on '1'") in terminal.before
    terminal.sendline("p 'got ' + str(value)[:10].strip('[\\'').upper()")
    terminal.expect_exact("got ROW00000")
    terminal.sendline("continue")
    terminal.expect_exact("1 record in, 1 out")
    terminal.expect_exact("  row00000")
    assert exit_status(terminal) == 0
    assert sorted(os.listdir()) == ["in.txt", "tmp", "w.py"] and not os.listdir("tmp")


def test_a_failure_shows_its_whole_traceback_once_and_leaves_the_job_alone():
    rows(), write("w.py", WORKER)
    cli("run -i in.txt --python w.py:same")
    before = tree(JOB)
    terminal = in_terminal("--python w.py:fails")
    assert exit_status(terminal) == 1
    said = terminal.before
    assert said.count("called") == 1 and "in fails" in said and "in inner" in said
    assert "ZeroDivisionError" in said and tree(JOB) == before


def test_ctrl_c_ends_the_worker_and_leaves_nothing():
    rows(), write("w.py", "import time\ndef f(b):\n    print('asleep')\n    time.sleep(600)\n")
    terminal = in_terminal("-i in.txt --python w.py:f")
    terminal.expect("asleep")
    terminal.sendintr()
    assert exit_status(terminal) == 1 and "KeyboardInterrupt" in terminal.before
    assert sorted(os.listdir()) == ["in.txt", "tmp", "w.py"]
