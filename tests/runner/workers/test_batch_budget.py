"""--batch-budget, and the size of batches after running out of memory."""

import json
import random
from itertools import pairwise

import pyarrow.parquet as pq
import pytest
from support.helpers import JOB, cli, lines, python, read, write

from gpushard.runner.workers.feeding import budget
from gpushard.runner.workers.feeding.batch_size import BatchSizer

RUN = "run -i in.jsonl --columns text --shards 2 --retries 0"


def texts(count=300, seed=0):
    rng = random.Random(seed)
    made = [chr(97 + n % 26) * min(300, int(rng.lognormvariate(3, 1))) for n in range(count)]
    rows = [json.dumps({"id": n, "text": text}) + "\n" for n, text in enumerate(made)]
    write("in.jsonl", "".join(rows))
    return made


@pytest.mark.parametrize("seed", range(20))
def test_every_plan_is_within_the_budget_and_pads_little(seed):
    rng = random.Random(seed)
    limit, most = rng.choice([1, 50, 2000, 16384]), rng.choice([None, 1, 32])
    lengths = [1 + int(rng.lognormvariate(3, 1.5)) for _ in range(rng.choice([1, 5, 600, 4096]))]
    lengths.sort(reverse=True)
    batches = [lengths[a:b] for a, b in pairwise([0, *budget.plan_batches(lengths, limit, most)])]
    assert [length for batch in batches for length in batch] == lengths
    for batch in batches:
        assert len(batch) == 1 or len(batch) * batch[0] <= limit
        assert len(batch) <= (most or len(lengths))
    assert sum(len(batch) * batch[0] for batch in batches) <= 1.1 * sum(lengths)


def test_equal_lengths_fill_the_budget():
    assert budget.plan_batches([10] * 25, 100, None) == [10, 20, 25]


@pytest.mark.parametrize(
    ("result", "flags"),
    [
        ("list(b['text'])", ""),
        ("[t or None for t in b['text']]", ""),
        ("['\\ufeff' + t for t in b['text']]", ""),
        ("[(t, len(t) if len(t) < 30 else 0.5) for t in b['text']]", ""),
        ("{'v': np.array([[len(t), 1] for t in b['text']], 'f2')}", "--keep-columns id"),
        ("[{'t': t} if len(t) < 40 else {'t': t, 'long': True} for t in b['text']]", ""),
        ("[list(t[: len(t) % 3]) for t in b['text']]", "--explode"),
        ("[[{'c': c} for c in t[: len(t) % 3]] for t in b['text']]", "--explode --keep-columns id"),
        ("[[] for t in b['text']]", "--explode --keep-columns id"),
    ],
)
def test_the_output_is_the_same_as_without_a_budget(result, flags):
    texts()
    cli(f"{RUN} {flags} --job plain -o plain.parquet", *python(result))
    cli(f"{RUN} {flags} --batch-budget 400 -o sorted.parquet", *python(result))
    assert pq.read_table("sorted.parquet").equals(pq.read_table("plain.parquet"))


@pytest.mark.slow
def test_the_length_is_that_of_the_prepared_records_longest_value():
    made = texts()
    write("p.py", "g = lambda r: {'label': 1, 'ids': [0] * (400 - len(r['text'])), 'few': [1]}")
    result = "[(len(r['ids']), len(b) * len(b[0]['ids'])) for r in b]"
    cli(f"{RUN} --prepare p.py:g --batch-budget 1000 -o out.tsv", *python(result))
    lengths, costs = zip(*(map(int, line.split()) for line in lines("out.tsv")), strict=True)
    assert list(lengths) == [400 - len(text) for text in made] and 800 < max(costs) <= 1000


def test_skipped_records_keep_their_places():
    made = texts()
    bad = [number for number, text in enumerate(made) if len(text) in (7, 33)]
    worker = python("[1 / (len(t) not in (7, 33)) for t in b['text']]")
    cli(f"{RUN} --shards 1 --batch-budget 400 --skip-bad 99 -o out.csv", *worker)
    assert lines("out.csv") == [f"{n},1.0" for n in range(len(made)) if n not in bad]
    for number, row in zip(bad, lines(JOB / "skipped.tsv")[1:], strict=True):
        assert f"line {number + 1} " in row


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--columns id", "has no length"),
        ("--columns text --expect any", "leave out --expect"),
        ("--columns text --group-by id", "tear apart"),
    ],
)
def test_a_budget_is_refused_where_it_cannot_work(flags, message):
    write("in.csv", "id,text\n1,a\n2,b\n")
    assert message in cli(f"run -i in.csv --batch-budget 9 {flags}", *python("b"), status=2)


HUNGRY = """
def f(b):
    if len(b) * max(map(len, b)) > 1200:
        raise RuntimeError("CUDA out of memory. Tried to allocate 2.00 GiB")
    return [len(b)] * len(b)
"""


def test_the_batch_grows_back_after_one_long_record():
    write("in.txt", "".join("x" * (900 if n == 10 else 4) + "\n" for n in range(2000)))
    write("w.py", HUNGRY)
    assert "halved to 1." in cli("run -i in.txt -o out.txt --shards 1 --python w.py:f")
    assert len(lines("out.txt")) == 2000 and lines("out.txt")[1500] == "256"


def test_a_budget_is_halved_too():
    write("in.txt", "xxxxxxxxxx\n" * 900), write("w.py", HUNGRY)
    said = cli("run -i in.txt -o out.txt --shards 1 --batch-budget 4000 --python w.py:f")
    assert "batch budget is halved to 1000" in said and lines("out.txt")[0] == "100"


def test_a_size_that_keeps_failing_is_tried_ever_more_rarely():
    sizer, failures = BatchSizer(), 0
    sizer.set_usual(256)
    for _ in range(10_000):
        if sizer.size > 100:
            failures += 1
            sizer.failed(sizer.size)
        else:
            assert sizer.size == 64
            sizer.succeeded(sizer.size)
    assert 4 < failures < 12


@pytest.mark.parametrize("flags", ["", "--batch-budget 500"])
def test_a_record_that_is_too_large_alone_can_be_skipped(flags):
    write("in.txt", "a\nb\n" + "x" * 5000 + "\nc\n"), write("w.py", HUNGRY)
    run = f"run -i in.txt -o out.txt --shards 1 --retries 0 --python w.py:f {flags}"
    assert "use --skip-bad" in cli(run, status=1)
    cli(f"{run} --skip-bad 1")
    assert [line.split()[0] for line in lines("out.txt")] == ["0", "1", "3"]
    assert "out of memory even with a single record" in read(JOB / "skipped.tsv")


@pytest.mark.parametrize(
    ("error", "remedy"),
    [
        ("GET was unable to find an engine to execute this computation", "cuDNN has no code"),
        ("cuDNN is unavailable or disabled: dlopen failed for libcudnn.so", "cannot load cuDNN"),
        ("invalid literal for int() with base 10: 'GPU-1a2b'", "CUDA_DEVICE_ORDER=PCI_BUS_ID"),
    ],
)
def test_a_fault_of_the_host_is_not_blamed_on_a_record(error, remedy):
    write("in.txt", "a\nb\n"), write("w.py", f"def f(b): raise RuntimeError({error!r})")
    said = cli("run -i in.txt --shards 1 --retries 0 --python w.py:f", status=1)
    assert remedy in said and "That was for" not in said


def test_a_worker_that_sorts_its_batch_cannot_scramble_the_shard():
    data = read(write("in.txt", "1\n30\n2\n10\n3\n20\n"))
    said = cli("run -i in.txt -o out.txt --shards 1 --batch-budget 9", *python("b.sort() or b"))
    assert read("out.txt") == data and "one record at a time" in said
