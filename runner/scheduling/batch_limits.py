"""The largest batch that each device can take, as learned from running out of memory."""

from gpushard.base import console


class BatchLimits:
    """An upper limit on the batch size for each device.

    A limit is kept when a worker ends, so that the next worker does not run out of memory too.
    """

    def __init__(self) -> None:
        self._limits: dict[str, int] = {}
        self._halving_is_futile = False

    def get(self, device: str) -> int | None:
        """Return the device's limit, or None if the device has no limit."""
        return self._limits.get(device)

    def lower(self, device: str, size: int) -> None:
        """Lower the device's limit to `size` and tell the user, unless it is already that low."""
        if device not in self._limits or size < self._limits[device]:
            self._limits[device] = size
            console.info(f"{device} seems to be out of memory: the batch size is halved to {size}.")

    def try_halving(self, device: str, size: int | None) -> bool:
        """Halve the limit after a worker died, and return whether a new attempt is worthwhile.

        Some libraries abort the process when memory runs out. `size` is the batch size that the
        worker was using, or None if that is not known.
        """
        if size is None or self._halving_is_futile:
            return False
        if size == 1:
            # Even a single record failed, so the cause was not memory.
            self._halving_is_futile = True
            self._limits.pop(device, None)
            return False
        self.lower(device, size // 2)
        return True

    def record_success(self) -> None:
        """Note that a shard has succeeded, which makes halving worth trying again."""
        self._halving_is_futile = False
