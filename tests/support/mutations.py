"""Damage a small valid file of each format at random, and see what gpushard makes of it.

Usage: python -m support.mutations COUNT [FORMAT...], with tests/ on PYTHONPATH.
Each run must give a result or exit 2 with a sentence, within limits on time and memory. It is a
fork of this process with an inline worker, so that the libraries are imported only once.
"""

import gzip
import json
import os
import random
import resource
import shutil
import signal
import sys
import tarfile
import tempfile
import traceback
from collections import Counter
from collections.abc import Callable
from contextlib import chdir
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path

import numpy as np
import pytest

from gpushard import cli
from support import inline
from support.helpers import TRACEBACK
from support.places import DATA

SECONDS = 60
MEMORY = 3 << 30  # beyond what the libraries have mapped
FILE_SIZE = 1 << 30
#: SAM and VCF reach a worker as lines, so a damaged one shows only once it is in a result.
UNMERGEABLE = "error: The run stopped because its first results cannot be merged."
VOLUME = np.arange(4 * 8 * 8, dtype="f4").reshape(4, 8, 8)
ROWS = "run -i {} --shards 2 --python w.py:f -o out"
TILES = "run -i {} --tile 64 --python w.py:f -o out.npy"
COPY = "run -i {} --shards 2 -o out -- cat"
MODEL = "run -i table.csv --shards 1 --allow-nan --columns x,y,z --model {} -o out.csv"
SAM = "@HD\tVN:1.6\n@SQ\tSN:c\tLN:99\n" + "".join(
    f"r{n}\t0\tc\t{n + 1}\t9\t4M\t*\t0\t0\tACGT\tIIII\tNM:i:{n}\n" for n in range(9)
)
VCF = "##fileformat=VCFv4.2\n##contig=<ID=c>\n#CHROM\tPOS\tID\tREF\tALT\tQUAL\tFILTER\tINFO\n"
VCF += "".join(f"c\t{n + 1}\t.\tA\tC\t9\tPASS\t.\n" for n in range(9))
CSV = "x,y,z\n" + "".join(f"{n},{n / 4},1\n" for n in range(9))


@dataclass(frozen=True)
class Specimen:
    name: str  # of the file or folder
    make: Callable[[Path], object]
    command: str
    imports: tuple[str, ...] = ()
    has_checksum: bool = False  # so a result must be the undamaged one


def text(content):
    return lambda path: path.write_text(content)


def zstd(path):
    from gpushard.formats import zstd as library

    checksum = {library.zstd.CompressionParameter.checksum_flag: 1}
    path.write_bytes(library.zstd.compress(CSV.encode(), options=checksum))


def bam(path):
    import pysam

    path.with_suffix(".sam").write_text(SAM)
    pysam.view("--no-PG", "-bo", str(path), str(path.with_suffix(".sam")), catch_stdout=False)


def parquet(path):
    import pyarrow as pa
    import pyarrow.parquet as pq

    columns = {"x": range(9), "text": list("abcabcabc"), "list": [[0.5] * n for n in range(9)]}
    pq.write_table(pa.table(columns), path, row_group_size=5)


def hdf5(path):
    import h5py

    with h5py.File(path, "w") as file:
        file.create_dataset("x", data=VOLUME, chunks=(2, 8, 8), compression="gzip")
        file["x"].attrs["unit"], file["id"] = "nm", ["a", "b", "c", "d"]


def tiff(**options):
    return lambda path: import_module("tifffile").imwrite(path, VOLUME, **options)


def mrc(path):
    import_module("mrcfile").write(path, VOLUME, voxel_size=2)


def store(driver):
    def make(path):
        spec = {"driver": driver, "kvstore": {"driver": "file", "path": f"{path.absolute()}/"}}
        opening = import_module("tensorstore").open
        opening(spec, create=True, dtype="float32", shape=VOLUME.shape).result()[...] = VOLUME

    return make


def ome_zarr(path):
    store("zarr")(path / "0")
    level = {"path": "0", "coordinateTransformations": [{"type": "scale", "scale": [2, 1, 1]}]}
    axes = [{"name": name, "type": "space", "unit": "micrometer"} for name in "zyx"]
    image = {"version": "0.4", "axes": axes, "datasets": [level]}
    (path / ".zattrs").write_text(json.dumps({"multiscales": [image]}))


def keras_model(path):
    import keras

    keras.Sequential([keras.Input((3,)), keras.layers.Dense(1)]).save(path)


def saved_model(path):
    import tensorflow as tf

    module = tf.Module()
    module.weight = tf.Variable(3.0)
    call = tf.function(lambda given: {"made": given * module.weight})
    tf.saved_model.save(module, path, call.get_concrete_function(tf.TensorSpec((None, 3))))


def onnx_model(path):
    import onnx
    from onnx import helper, numpy_helper

    given, made = ([helper.make_tensor_value_info(name, 1, ["n", 3])] for name in "io")
    weights = [numpy_helper.from_array(np.ones(3, "f4"), "w")]
    graph = helper.make_graph(
        [helper.make_node("Mul", ["i", "w"], ["o"])], "g", given, made, weights
    )
    onnx.save(
        helper.make_model(graph, opset_imports=[helper.make_opsetid("", 13)], ir_version=8), path
    )


def torch_model(path):
    import torch

    shapes = ({0: torch.export.Dim("n")},)
    program = torch.export.export(torch.nn.Linear(3, 1), (torch.ones(4, 3),), dynamic_shapes=shapes)
    torch.export.save(program, path)


def care(path):
    path.mkdir()
    for file in (DATA / "care/care-2d").iterdir():
        if file.suffix in (".json", ".h5"):
            shutil.copy(file, path)
    np.save("image.npy", VOLUME.reshape(16, 16))


def cryocare(path):
    care(Path("model"))
    Path("model/norm.json").write_text('{"mean": 100.0, "std": 50.0}')
    with tarfile.open(path, "w:gz") as archive:
        archive.add("model")


def subvolumes(path):
    path.mkdir()
    for x in (0, 4):
        np.savez_compressed(path / f"seg-{x}_0_0", segmentation=(VOLUME // 100).astype("u1"))


def deepsignal(_path):
    """A checkpoint, and both kinds of input for it."""
    from support import make_checkpoint
    from support.fast5 import simulated_read

    make_checkpoint.main(["model/ckpt", "--signals", "100", "--no-cnn"])
    rows = (DATA / "simulated_features.tsv").read_text().splitlines(keepends=True)
    Path("features.tsv").write_text("".join(rows[:3]))
    for number in range(2):
        simulated_read(f"reads/{number}.fast5")


RESTORE = "run -i image.npy --allow-nan --model {} -o out.npy"
CALL = "run --shards 1 --allow-nan --model model -o out.tsv -i "
ONNX = ("onnx", "onnxruntime")
TENSORFLOW = ("tensorflow", "keras")
SPECIMENS = {
    "lines": Specimen("a.txt", text("one word\ntwo more words\nthree\n"), ROWS),
    "csv": Specimen("a.csv", text(CSV), ROWS + " --columns x,y"),
    "tsv": Specimen("a.tsv", text(CSV.replace(",", "\t")), ROWS + " --columns x,y"),
    "jsonl": Specimen("a.jsonl", text('{"x": 1, "y": ["a"]}\n' * 5), ROWS + " --columns x,y"),
    "fasta": Specimen("a.fa", text(">a b\nACGT\nAC\n" * 5), COPY),
    "fastq": Specimen("a.fq", text("@a b\nACGT\n+\nIIII\n" * 5), COPY),
    "sam": Specimen("a.sam", text(SAM), ROWS),
    "vcf": Specimen("a.vcf", text(VCF), ROWS),
    "gzip": Specimen(
        "a.csv.gz",
        lambda p: p.write_bytes(gzip.compress(CSV.encode(), mtime=0)),
        COPY,
        has_checksum=True,
    ),
    "zstd": Specimen("a.csv.zst", zstd, COPY, (), has_checksum=True),
    "bam": Specimen(
        "a.bam",
        bam,
        "run -i {} --shards 2 --python w.py:names -o out",
        ("pysam",),
        has_checksum=True,
    ),
    "parquet": Specimen("a.parquet", parquet, ROWS + ".parquet"),
    "npy": Specimen("a.npy", lambda path: np.save(path, VOLUME[0]), ROWS + ".npy --allow-nan"),
    "hdf5": Specimen("a.h5", hdf5, ROWS + ".h5 --allow-nan --dataset x --dataset id"),
    "hdf5-volume": Specimen("a.h5", hdf5, TILES + " --allow-nan"),
    "tiff": Specimen(
        "a.tif",
        tiff(imagej=True, compression="zlib", metadata={"axes": "ZYX"}),
        TILES + " --allow-nan",
    ),
    "ome-tiff": Specimen("a.ome.tif", tiff(metadata={"axes": "ZYX"}), TILES + " --allow-nan"),
    "mrc": Specimen("a.mrc", mrc, TILES + " --allow-nan"),
    "zarr": Specimen("a.zarr", store("zarr"), TILES + " --allow-nan"),
    "zarr3": Specimen("a.zarr", store("zarr3"), TILES + " --allow-nan"),
    "n5": Specimen("a.n5", store("n5"), TILES + " --allow-nan"),
    "ome-zarr": Specimen("a.ome.zarr", ome_zarr, TILES + " --allow-nan"),
    "ffn": Specimen("ffn", subvolumes, "merge --ffn {} -o out.npy", (), has_checksum=True),
    "calls": Specimen(
        "calls.tsv", text("c\t5\t+\t5\tread\tt\t0.25\t0.75\t1\tACG\n" * 5), "frequency {} -o out"
    ),
    "onnx": Specimen("m.onnx", onnx_model, MODEL, ONNX),
    "features": Specimen("features.tsv", deepsignal, CALL + "{}", ONNX),
    "fast5": Specimen("reads", deepsignal, CALL + "{} --kmer-len 13", ONNX),
    "checkpoint": Specimen("model", deepsignal, CALL + "features.tsv", ONNX, has_checksum=True),
    "keras": Specimen("m.keras", keras_model, MODEL, TENSORFLOW, has_checksum=True),
    "keras-h5": Specimen("m.h5", keras_model, MODEL, TENSORFLOW),
    "saved-model": Specimen("m", saved_model, MODEL, TENSORFLOW),
    "care": Specimen("m", care, RESTORE, TENSORFLOW),
    "cryocare": Specimen("m.tar.gz", cryocare, RESTORE, TENSORFLOW, has_checksum=True),
    "torch": Specimen(
        "m.pt2",
        torch_model,
        MODEL + " --unsafe-model",
        (
            "torch",
            "torch.export",
            "torch._export.serde.serialize",
            "torch.export.pt2_archive._package",
        ),
        has_checksum=True,
    ),
}
ALWAYS_IMPORTED = (
    "pyarrow.parquet",
    "pyarrow.compute",
    "h5py",
    "tifffile",
    "mrcfile",
    "tensorstore",
    "pandas",  # PyArrow imports it.
    "pynvml",
)
ALWAYS_IMPORTED += ("gpushard.commands.run", "gpushard.runner.workers.python.python_worker")


def mutated(data, rng):
    """Flip a bit, set a few bytes, write a telling number, or cut, drop or repeat a part."""
    data = bytearray(data)
    at = rng.randrange(len(data)) if rng.random() < 0.6 else rng.randrange(min(len(data), 300))
    kind, length = rng.randrange(8), rng.choice([1, 2, 4, 8, 40])
    if kind < 3:
        data[at] ^= 1 << rng.randrange(8)
    elif kind == 3:
        data[at : at + length] = rng.randbytes(length)
    elif kind == 4:
        data[at : at + 4] = rng.choice([b"\0\0\0\0", b"\xff\xff\xff\xff", b"\xff\xff\xff\x7f"])
    elif kind == 5:
        del data[at:]
    elif kind == 6:
        del data[at : at + length]
    else:
        data[at:at] = data[at : at + length]
    return bytes(data)


def forked(action):
    """Return the exit status of `action` in a child process, and all that it printed."""
    with tempfile.TemporaryFile() as log:
        if (pid := os.fork()) == 0:
            status = 70
            try:
                os.dup2(log.fileno(), 1), os.dup2(log.fileno(), 2)
                action()
                status = 0
            except SystemExit as ended:
                status = ended.code or 0
            except BaseException:
                traceback.print_exc()
            finally:
                sys.stderr.flush()
                os._exit(status)
        status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        log.seek(0)
        return status, log.read().decode(errors="replace")


def run(specimen):
    def limited():
        mapped = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (mapped + MEMORY,) * 2)
        resource.setrlimit(resource.RLIMIT_FSIZE, (FILE_SIZE,) * 2)
        signal.alarm(SECONDS)
        inline.install(pytest.MonkeyPatch())
        sys.argv = ["gpushard", *specimen.command.format(specimen.name).split()]
        cli.main()

    shutil.rmtree("gpushard-job", ignore_errors=True)
    for path in Path().glob("out*"):
        path.unlink()
    return forked(limited)


def outcomes(format, count):
    """Yield each seed, with "result", a kind of refusal, or what went wrong."""
    specimen = SPECIMENS[format]
    for module in (*ALWAYS_IMPORTED, *specimen.imports):
        import_module(module)
    Path("w.py").write_text("f = lambda b: b\nnames = lambda b: [str(read) for read in b]\n")
    Path("table.csv").write_text(CSV)
    top = Path(specimen.name)
    for status, said in (forked(lambda: specimen.make(top)), run(specimen)):
        assert status == 0, said
    right = next(Path().glob("out*")).read_bytes()
    files = sorted(
        path for path in [top, *top.rglob("*")] if path.is_file() and path.stat().st_size
    )
    for seed in range(count):
        rng = random.Random(f"{format} {seed}")
        file = rng.choice(files)
        whole = file.read_bytes()
        file.write_bytes(mutated(whole, rng))
        status, said = run(specimen)
        file.write_bytes(whole)
        if status == 2 and "error: " in said and not TRACEBACK.search(said):
            yield seed, "refusal"
        elif status == 1 and UNMERGEABLE in said and not TRACEBACK.search(said):
            yield seed, "refusal to merge"
        elif status != 0:
            yield seed, f"exit {status} for {file}: {said[-600:]}"
        elif specimen.has_checksum and next(Path().glob("out*")).read_bytes() != right:
            yield seed, f"a wrong result: {said[-600:]}"
        else:
            yield seed, "result"


def main():
    os.environ.update(CUDA_VISIBLE_DEVICES="", TF_CPP_MIN_LOG_LEVEL="3", OMP_NUM_THREADS="1")
    faults = 0
    for format in sys.argv[2:] or SPECIMENS:
        counts = Counter()
        with tempfile.TemporaryDirectory() as folder, chdir(folder):
            for seed, outcome in outcomes(format, int(sys.argv[1])):
                if outcome not in ("result", "refusal", "refusal to merge"):
                    print(f"FAULT {format} {seed}: {outcome!r}", flush=True)
                    outcome, faults = "fault", faults + 1
                counts[outcome] += 1
        print(format, dict(counts), flush=True)
    sys.exit(bool(faults))


if __name__ == "__main__":
    main()
