"""Whom to blame for a failure: the shard, the device or the worker. No I/O."""

from collections import defaultdict
from collections.abc import Iterable

_STRIKES = 3  # different shards that fail on one device, and nowhere else, to make it suspect
_HOPELESS_ATTEMPTS = 6
_HOPELESS_SHARDS = 3
_HOPELESS_SHARDS_AFTER_SUCCESS = 10


class Retries:
    def __init__(self, devices: Iterable[str], retries: int) -> None:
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
        return shard in self._bad_input or counted > self._retries

    def may_retry(self, shard: int, device: str) -> bool:
        """A shard goes to a device on which it has failed least."""
        failed_on = self._failed_on.get(shard, [])
        fewest = min(map(failed_on.count, self.usable()), default=0)
        return not self.exhausted(shard) and failed_on.count(device) == fewest

    def is_new_to(self, shard: int, device: str) -> bool:
        return device not in self._failed_on.get(shard, ())

    def hopeless(self) -> bool:
        """Whether everything fails, so that further attempts would only repeat the message."""
        shards = _HOPELESS_SHARDS_AFTER_SUCCESS if self.any_success else _HOPELESS_SHARDS
        return not self._devices or (
            len(self.streak) >= _HOPELESS_ATTEMPTS
            and len({shard for shard, _ in self.streak}) >= shards
            and {device for _, device in self.streak} >= self.usable()
        )
