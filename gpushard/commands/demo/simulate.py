"""Simulated feature rows in deepsignal's format. They are not from a sequencer."""

from collections.abc import Iterator

import numpy as np

_SITES_PER_READ = 20
_LEVELS = np.array([-1.1, -0.3, 0.4, 1.0])  # the mean current of A, C, G and T
_METHYL_SHIFT = np.array([0.25, 0.5, 0.25])  # added at the middle base and its two neighbours


def rows(count: int, seed: int, base_count: int = 17, signal_count: int = 360) -> Iterator[str]:
    """Yield lines of features with k-mers of `base_count` bases and `signal_count` raw values.

    The last column is the true label, which is 1 if the middle C is methylated.
    """
    random = np.random.default_rng(seed)
    middle = base_count // 2
    for number in range(count):
        codes = random.integers(4, size=base_count)
        codes[middle : middle + 2] = (1, 2)  # CG
        label = int(random.integers(2))
        means = _LEVELS[codes] + random.normal(0, 0.15, base_count)
        means[middle - 1 : middle + 2] += label * _METHYL_SHIFT
        deviations = random.uniform(0.05, 0.3, base_count)
        lengths = 3 + random.geometric(0.15, base_count)
        signal = random.normal(np.repeat(means, lengths), np.repeat(deviations, lengths))
        window = np.zeros(signal_count)  # the signal, cut or padded with zeros to a fixed length
        window[: len(signal)] = signal[:signal_count]
        position = str(1000 + 37 * number)
        read_name = f"read{number // _SITES_PER_READ}"
        kmer = "".join("ACGT"[code] for code in codes)
        columns = ["chrSim", position, "+", position, read_name, "t", kmer]
        for values in (means, deviations, lengths, window):
            columns.append(",".join(map(str, values.round(6).tolist())))
        columns.append(str(label))
        yield "\t".join(columns) + "\n"
