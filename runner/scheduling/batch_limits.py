"""How large a batch each device can take, as learned from running out of memory."""

from gpushard.base import console


class BatchLimits:
    """The limits outlive a worker, so that its replacement does not run out of memory again."""

    def __init__(self) -> None:
        self._limits: dict[str, int] = {}
        self._halving_is_futile = False

    def of(self, device: str) -> int | None:
        return self._limits.get(device)

    def lower(self, device: str, size: int) -> None:
        if size < self._limits.get(device, size + 1):
            self._limits[device] = size
            console.info(f"{device} seems to be out of memory: the batch size is halved to {size}.")

    def halve_after_abort(self, device: str, size: int | None) -> bool:
        """Some libraries abort when out of memory. True if a smaller batch is worth a try."""
        if size is None or self._halving_is_futile:
            return False
        if size == 1:  # so the cause was not memory
            self._halving_is_futile = True
            self._limits.pop(device, None)
            return False
        self.lower(device, size // 2)
        return True

    def succeeded(self) -> None:
        self._halving_is_futile = False
