"""Simulated feature rows in deepsignal's format. They are not from a sequencer."""

from collections.abc import Iterator

import numpy as np

_SITES_PER_READ = 20
_LEVELS = np.array([-1.1, -0.3, 0.4, 1.0])  # the mean current of A, C, G and T
_METHYL_SHIFT = np.array([0.25, 0.5, 0.25])  # added at the middle base and its two neighbours


def rows(count: int, seed: int, bases: int = 17, signals: int = 360) -> Iterator[str]:
    """Yield lines of features for k-mers of `bases` bases, each with `signals` raw values.

    The last column is the true label, which is 1 if the middle C is methylated.
    """
    random = np.random.default_rng(seed)
    middle = bases // 2
    for number in range(count):
        codes = random.integers(4, size=bases)
        codes[middle : middle + 2] = (1, 2)  # CG
        label = int(random.integers(2))
        means = _LEVELS[codes] + random.normal(0, 0.15, bases)
        means[middle - 1 : middle + 2] += label * _METHYL_SHIFT
        deviations = random.uniform(0.05, 0.3, bases)
        lengths = 3 + random.geometric(0.15, bases)
        samples = random.normal(np.repeat(means, lengths), np.repeat(deviations, lengths))[:signals]
        position = 1000 + 37 * number
        site = f"chrSim\t{position}\t+\t{position}\tread{number // _SITES_PER_READ}\tt"
        lists = [means, deviations, lengths, np.pad(samples, (0, signals - len(samples)))]
        cells = [",".join(map(str, values.round(6).tolist())) for values in lists]
        yield "\t".join([site, "".join("ACGT"[code] for code in codes), *cells, f"{label}\n"])
