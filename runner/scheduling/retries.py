"""Whom to blame for a failure: the shard, the device or the worker. No I/O."""

from collections import defaultdict
from collections.abc import Callable, Iterable

_STRIKES = 3  # different shards that fail on one device, and nowhere else, to make it suspect
_HOPELESS_ATTEMPTS = 6
_HOPELESS_SHARDS = 3
_HOPELESS_SHARDS_AFTER_SUCCESS = 10


class Retries:
    def __init__(
        self, devices: Iterable[str], retries: int, sample_of: Callable[[int], int] | None = None
    ) -> None:
        self._sample_of = sample_of
        self._sample_streaks: dict[int, list[tuple[int, str]]] = defaultdict(list)
        self._sound_samples: set[int] = set()  # that have had a success
        self._devices = set(devices)
        self._retries = retries
        self._failed_on: dict[int, list[str]] = defaultdict(list)
        self._strikes: dict[str, set[int]] = defaultdict(set)  # since the device's last success
        self._succeeded: set[int] = set()  # after having failed
        self._bad_input: set[int] = set()
        self.streak: list[tuple[int, str]] = []  # failures since the last success anywhere
        self.any_success = False
        self.retired: list[str] = []

    def failed(self, shard: int, device: str, *, bad_input: bool = False) -> None:
        self.streak.append((shard, device))
        if self._sample_of:
            self._sample_streaks[self._sample_of(shard)].append((shard, device))
        if bad_input:
            self._bad_input.add(shard)
            return
        self._failed_on[shard].append(device)
        self._strikes[device].add(shard)
        if len(set(self._failed_on[shard]) - set(self.retired)) > 1:
            for strikes in self._strikes.values():  # it is the shard's fault
                strikes.discard(shard)

    def succeeded(self, shard: int, device: str) -> list[str]:
        """Returns the devices that are now retired, as their failed shards succeeded elsewhere."""
        self.any_success = True
        self.streak.clear()
        if self._sample_of:
            self._sample_streaks.pop(self._sample_of(shard), None)
            self._sound_samples.add(self._sample_of(shard))
        self._strikes.pop(device, None)
        if shard not in self._failed_on:
            return []
        self._succeeded.add(shard)
        broken = [
            other
            for other, strikes in self._strikes.items()
            if other in self._devices and len(strikes & self._succeeded) >= _STRIKES
        ]
        for other in broken:
            self.retire(other)
        return broken

    def retire(self, device: str) -> None:
        if device in self._devices:
            self._devices.remove(device)
            self.retired.append(device)

    def usable(self) -> set[str]:
        """A suspect device waits for the others' verdict on its shards, unless all are suspect."""
        trusted = {device for device in self._devices if len(self._strikes[device]) < _STRIKES}
        return trusted or self._devices

    def exhausted(self, shard: int) -> bool:
        usable = self.usable()
        counted = sum(device in usable for device in self._failed_on.get(shard, ()))
        return shard in self._bad_input or counted > self._retries or self.is_abandoned(shard)

    def is_abandoned(self, shard: int) -> bool:
        """Whether everything in its sample fails. The other samples go on."""
        if not self._sample_of or (sample := self._sample_of(shard)) not in self._sample_streaks:
            return False
        return self._all_fail(self._sample_streaks[sample], sample in self._sound_samples)

    def may_retry(self, shard: int, device: str) -> bool:
        """A shard goes to a device on which it has failed least."""
        failed_on = self._failed_on.get(shard, [])
        fewest = min(map(failed_on.count, self.usable()), default=0)
        return not self.exhausted(shard) and failed_on.count(device) == fewest

    def is_new_to(self, shard: int, device: str) -> bool:
        return device not in self._failed_on.get(shard, ())

    def hopeless(self) -> bool:
        """Whether everything fails, so that further attempts would only repeat the message."""
        if not self._devices:
            return True
        if not (sample_of := self._sample_of):
            return self._all_fail(self.streak, self.any_success)
        tried = [(sample_of(at), device) for at, device in self.streak if at not in self._bad_input]
        return self._all_fail(tried, any_success=True)

    def _all_fail(self, streak: list[tuple[int, str]], any_success: bool) -> bool:
        shards = _HOPELESS_SHARDS_AFTER_SUCCESS if any_success else _HOPELESS_SHARDS
        return (
            len(streak) >= _HOPELESS_ATTEMPTS
            and len({shard for shard, _ in streak}) >= shards
            and {device for _, device in streak} >= self.usable()
        )
