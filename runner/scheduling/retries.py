"""Decide whether to blame the shard, the device or the worker for a failure.

A shard that fails on several devices is at fault itself, and gets a limited number of retries. A
device on which several shards fail becomes suspect, and is retired if those shards then succeed on
other devices. If everything fails everywhere, the worker is at fault and the run stops.

This module does no I/O.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable

#: A device is suspect once this many different shards have failed on it and on no other device.
_STRIKES = 3
# A run is hopeless after this many failures in a row, if they involve enough different shards. More
# shards are needed once any shard has succeeded.
_HOPELESS_ATTEMPTS = 6
_HOPELESS_SHARDS = 3
_HOPELESS_SHARDS_AFTER_SUCCESS = 10

#: The shard and the device of each failure since the last success.
_Streak = list[tuple[int, str]]


class Retries:
    """The history of a run's failures, and the decisions that follow from that history.

    Attributes:
        streak: The failures since the last success on any device.
        any_success: Whether any shard has succeeded in this run.
        retired: The devices that get no more shards.
    """

    def __init__(
        self, devices: Iterable[str], retries: int, sample_of: Callable[[int], int] | None = None
    ) -> None:
        """With --each, `sample_of` returns the number of the sample that a shard belongs to."""
        self._sample_of = sample_of
        self._sample_streaks: dict[int, _Streak] = defaultdict(list)
        self._samples_with_success: set[int] = set()
        self._active_devices = set(devices)
        self._max_retries = retries
        # For each shard, the device of each of its failures.
        self._failed_on: dict[int, list[str]] = defaultdict(list)
        # For each device, the shards that have failed only there since the device's last success.
        self._strikes: dict[str, set[int]] = defaultdict(set)
        self._recovered_shards: set[int] = set()  # Shards that succeeded after a failure.
        self._bad_input_shards: set[int] = set()
        self.streak: _Streak = []
        self.any_success = False
        self.retired: list[str] = []

    def failed(self, shard: int, device: str, *, bad_input: bool = False) -> None:
        """Record a failed attempt. Bad input is not retried or counted against the device."""
        self.streak.append((shard, device))
        if self._sample_of:
            self._sample_streaks[self._sample_of(shard)].append((shard, device))
        if bad_input:
            self._bad_input_shards.add(shard)
            return
        self._failed_on[shard].append(device)
        self._strikes[device].add(shard)
        if len(set(self._failed_on[shard]) - set(self.retired)) > 1:
            # The shard has failed on several devices, so the shard is at fault.
            for strikes in self._strikes.values():
                strikes.discard(shard)

    def succeeded(self, shard: int, device: str) -> list[str]:
        """Record a success, and return the devices that are retired as a result.

        A device is retired once enough of the shards that failed there have succeeded elsewhere.
        """
        self.any_success = True
        self.streak.clear()
        if self._sample_of:
            sample = self._sample_of(shard)
            self._sample_streaks.pop(sample, None)
            self._samples_with_success.add(sample)
        self._strikes.pop(device, None)
        if shard not in self._failed_on:
            return []
        self._recovered_shards.add(shard)
        broken_devices = [
            other
            for other, strikes in self._strikes.items()
            if other in self._active_devices and len(strikes & self._recovered_shards) >= _STRIKES
        ]
        for broken in broken_devices:
            self.retire(broken)
        return broken_devices

    def retire(self, device: str) -> None:
        """Give the device no more shards in this run."""
        if device in self._active_devices:
            self._active_devices.remove(device)
            self.retired.append(device)

    def usable(self) -> set[str]:
        """Return the devices that may be given a shard.

        A suspect device is left out while the other devices try the shards that failed there. If
        every device is suspect, none is left out.
        """
        trusted = {
            device for device in self._active_devices if len(self._strikes[device]) < _STRIKES
        }
        return trusted or self._active_devices

    def is_exhausted(self, shard: int) -> bool:
        """Return whether the shard gets no further attempt.

        Only failures on usable devices count towards the limit on retries.
        """
        usable = self.usable()
        failures = sum(device in usable for device in self._failed_on.get(shard, ()))
        return (
            shard in self._bad_input_shards
            or failures > self._max_retries
            or self.is_abandoned(shard)
        )

    def is_abandoned(self, shard: int) -> bool:
        """Return whether the shard's sample is given up, because every attempt in it fails.

        The other samples carry on.
        """
        if self._sample_of is None:
            return False
        sample = self._sample_of(shard)
        if sample not in self._sample_streaks:
            return False
        had_success = sample in self._samples_with_success
        return self._everything_fails(self._sample_streaks[sample], had_success=had_success)

    def may_retry(self, shard: int, device: str) -> bool:
        """Return whether the device may retry the shard.

        A shard goes only to the usable devices on which it has failed least often.
        """
        failed_on = self._failed_on.get(shard, [])
        fewest_failures = min(map(failed_on.count, self.usable()), default=0)
        return not self.is_exhausted(shard) and failed_on.count(device) == fewest_failures

    def is_new_to(self, shard: int, device: str) -> bool:
        """Return whether the shard has never failed on the device."""
        return device not in self._failed_on.get(shard, ())

    def is_hopeless(self) -> bool:
        """Return whether everything fails, so that further attempts would only repeat the error."""
        if not self._active_devices:
            return True
        if self._sample_of is None:
            return self._everything_fails(self.streak, had_success=self.any_success)
        # With --each, count samples instead of shards, so that one bad sample cannot stop the run.
        sample_streak = [
            (self._sample_of(shard), device)
            for shard, device in self.streak
            if shard not in self._bad_input_shards
        ]
        return self._everything_fails(sample_streak, had_success=True)

    def _everything_fails(self, streak: _Streak, *, had_success: bool) -> bool:
        """Return whether a streak is long, and involves enough shards and every usable device."""
        min_shards = _HOPELESS_SHARDS_AFTER_SUCCESS if had_success else _HOPELESS_SHARDS
        return (
            len(streak) >= _HOPELESS_ATTEMPTS
            and len({shard for shard, _ in streak}) >= min_shards
            and {device for _, device in streak} >= self.usable()
        )
