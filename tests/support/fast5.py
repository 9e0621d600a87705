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


def simulated_sample(folder, read_count, shift, seed, length=400):
    """Write reads whose current is `shift` pA higher at the C of a CG, and half that beside it."""
    rng = np.random.default_rng(seed)
    for number in range(read_count):
        codes = rng.integers(4, size=length)
        is_site = np.append((codes[:-1] == 1) & (codes[1:] == 2), False)
        currents = np.array([75.0, 87, 98, 107])[codes] + rng.normal(0, 2, length)
        currents += shift * np.convolve(is_site, [0.5, 1, 0.5], "same")
        lengths = 3 + rng.geometric(0.15, length)
        picoamperes = rng.normal(np.repeat(currents, lengths), 2.5)
        signal = np.concatenate([[500] * 3, picoamperes * 8192 / 1400]).astype("i2")
        bases = "".join("ACGT"[code] for code in codes)
        simulated_read(Path(folder, f"{seed}-{number}.fast5"), bases, lengths, signal=signal)
