"""Write a simulated single-read fast5 file, as Tombo leaves it after re-squiggling."""

from pathlib import Path

import h5py
import numpy as np


def simulated_read(path, bases="ACGT" * 10, lengths=5, group="RawGenomeCorrected_000", signal=None):
    lengths = np.broadcast_to(lengths, len(bases))
    events = np.zeros(len(bases), [("start", "u4"), ("length", "u4"), ("base", "S1")])
    events["start"], events["length"] = np.cumsum(lengths) - lengths, lengths
    events["base"] = list(bases)
    Path(path).parent.mkdir(exist_ok=True)
    with h5py.File(path, "w") as file:
        file["Raw/Reads/Read_1/Signal"] = (
            np.arange(lengths.sum() + 3, dtype="i2") if signal is None else signal
        )
        file["Raw/Reads/Read_1"].attrs["read_id"] = Path(path).stem.encode()
        channel = file.create_group("UniqueGlobalKey/channel_id")
        channel.attrs.update({"offset": 4, "range": 1400, "digitisation": 8192})
        aligned = file.create_group(f"Analyses/{group}/BaseCalled_template")
        aligned.create_dataset("Events", data=events).attrs["read_start_rel_to_raw"] = 3
        place = {"mapped_chrom": "chr1", "mapped_strand": "-", "mapped_start": 100}
        aligned.create_group("Alignment").attrs.update(place)
    return Path(path)
