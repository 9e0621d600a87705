"""Decide when a gang that shows no progress counts as hung. This module does no I/O."""

from gpushard.base import console

#: After this much silence the user is warned, if the gang is not ended.
_WARNING_SECONDS = 1800.0
#: The built-in trainer may always be silent for this long once it has taken a step.
_MIN_SILENT_SECONDS = 600.0
#: It may also be silent for this multiple of its longest silence so far.
_LONGEST_SILENCE_FACTOR = 20
#: Before its first step, the built-in trainer is ended only if it uses no CPU for this long.
_IDLE_SECONDS = 1800.0
#: The use of the CPU is reported every 30 seconds, so a shorter limit could end a busy trainer.
_MIN_IDLE_SECONDS = 90.0


class HangDetector:
    """The policy for one start of a gang. Times are readings of any one clock.

    Args:
        timeout: The value of --stall-timeout.
        reports_steps: True for the built-in trainer, whose progress is its steps. A script's
            progress is only what it prints, so by default its silence does not end it.
        now: The time of the start.
    """

    def __init__(self, timeout: float | None, *, reports_steps: bool, now: float) -> None:
        self._timeout = timeout
        self._reports_steps = reports_steps
        self._progressed_at = now
        self._busy_at = now
        self._longest_silence: float | None = None  # None until the first progress.
        self._has_warned = False

    def note_progress(self, now: float) -> None:
        """Record that the gang has taken a step, or has printed something."""
        self._longest_silence = max(self._longest_silence or 0, now - self._progressed_at)
        self._progressed_at = now

    def note_busy(self, now: float) -> None:
        """Record that a member has recently used a CPU."""
        self._busy_at = now

    def verdict(self, now: float) -> str | None:
        """Return the reason to end the gang, or None if it may go on."""
        silence = now - self._progressed_at
        if self._timeout == 0:
            return None
        if self._reports_steps and self._longest_silence is None:
            limit = max(self._timeout or _IDLE_SECONDS, _MIN_IDLE_SECONDS)
            has_hung = now - self._busy_at > limit
        elif self._timeout:
            has_hung = silence > self._timeout
        elif self._reports_steps and self._longest_silence is not None:
            has_hung = silence > max(
                _MIN_SILENT_SECONDS, _LONGEST_SILENCE_FACTOR * self._longest_silence
            )
        else:
            has_hung = False
        if not has_hung:
            return None
        return (
            f"The training hangs: {self._describe_silence(silence)}. If it is only slow, raise "
            "--stall-timeout."
        )

    def warning(self, now: float) -> str | None:
        """Return a warning the first time that the gang has been silent for long."""
        silence = now - self._progressed_at
        if self._has_warned or self._timeout is not None or silence < _WARNING_SECONDS:
            return None
        self._has_warned = True
        return (
            f"the training may be hanging: {self._describe_silence(silence)}. To restart a silent "
            "training automatically, use --stall-timeout."
        )

    def _describe_silence(self, seconds: float) -> str:
        what = "no step has finished" if self._reports_steps else "no process has printed anything"
        return f"{what} for {console.duration(seconds)}"
