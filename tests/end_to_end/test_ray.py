"""`run --ray`, on a real Ray cluster where one can be started."""

import sys
from collections import Counter

import pytest
from support.clusters import on_cluster
from support.helpers import lines, read, rows, write

pytestmark = pytest.mark.cluster

# Says where it runs, waits until $1 workers have, and hangs on the node named in the file `hang`.
TOOL = """
echo "$2 $RAY_RAYLET_PID $CUDA_VISIBLE_DEVICES" >>seen-$1
until [ $(sort -u seen-$1 | wc -l) -ge $1 ]; do sleep .1; done
if grep -qsx "$RAY_RAYLET_PID" hang; then
    setsid sh -c 'sleep 999 & echo $! >>pids; wait' &
    wait
fi
tr a-z A-Z
"""
RUN = "gpushard run --ray auto -i in.txt --shards 25"
NO_PIDS_LEFT = """await '! ps -o stat= -p $(paste -sd, pids) | grep -qv Z'"""


def on_ray(script, **settings):
    write("tool.sh", TOOL)
    return on_cluster("ray", ["ray", "ip"], script, LOCAL_RAY_PYTHON=sys.executable, **settings)


def assert_pinned(workers, gpus):
    places = Counter(tuple(line.split()[1:]) for line in set(lines(f"seen-{workers}")))
    assert list(places.values()) == [workers // 4] * 4
    assert sorted(gpu for _, gpu in places) == sorted(2 * gpus)


def test_each_worker_sees_exactly_its_own_gpu_even_if_ray_leaves_the_variable_alone():
    data = rows(100)
    other = rows(7, "other.txt")
    write("w.py", "import os\nf = list.copy\ng = lambda r: r + os.environ['CUDA_VISIBLE_DEVICES']")
    on_ray(
        f"{RUN} -i other.txt --each -o {{name}}.out -- sh tool.sh 4 {{worker}}\n"
        f"{RUN} --job prepared -o out.txt --prepare w.py:g --python w.py:f --batch-budget 20\n"
        "gpushard train --ray auto --workers-per-gpu 2 -- sh tool.sh 8 {rank}",
        CUDA_VISIBLE_DEVICES="GPU-aa,MIG-bb",
        RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES="1",
    )
    assert (read("in.out"), read("other.out")) == (data.upper(), other.upper())
    assert read("out.txt") == data  # The preparers saw no GPU.
    assert_pinned(4, ["GPU-aa", "MIG-bb"]), assert_pinned(8, ["GPU-aa", "MIG-bb"])


def test_a_killed_driver_and_a_killed_node_leave_nothing_and_lose_nothing():
    data = rows(100)
    done = on_ray(f"""
        cp $LOCAL_RAY_DIR/n2.pid hang
        {RUN} -o out.txt --retries 0 -- sh tool.sh 4 {{worker}} &
        await '[ "$(cat pids 2>/dev/null | wc -l)" = 2 ]'
        kill -KILL $!
        {NO_PIDS_LEFT}

        rm pids seen-4
        {RUN} -o out.txt --retries 0 --restart &
        await '[ "$(cat pids 2>/dev/null | wc -l)" = 2 ]'
        kill -KILL $(cat hang)
        wait $!
        {NO_PIDS_LEFT}""")
    assert done.stderr.count("is retired") == 2
    assert read("out.txt") == data.upper()


def test_workers_share_gpus_and_what_cannot_work_is_an_error_and_not_a_wait():
    data = rows(100)
    done = on_ray(f"""
        {RUN} --job shared -o out.txt --workers-per-gpu 2 -- sh tool.sh 8 {{worker}}
        mkdir private
        unshare --mount sh -c 'mount -t tmpfs none private; {RUN} --job private/j -- cat' || echo $?
        {RUN} --gpus-per-worker 3 -- cat || echo $?
        gpushard run --ray 127.0.0.1:9 || echo $?
        gpushard run --ray local || echo $?""")
    assert read("out.txt") == data.upper()
    assert_pinned(8, ["0", "1"])
    assert done.stdout.split() == ["2"] * 4
    for message in ("cannot see the job folder", "No node", "no Ray cluster answers", "takes auto"):
        assert message in done.stderr
