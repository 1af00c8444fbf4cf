"""Tells from the heartbeats whether the workers are stuck, and which of them is to blame."""

from collections.abc import Mapping

from crossfuse.pipeline.system.heartbeat import Heartbeat

HEARTBEAT_SECONDS = 0.5
# A worker that is this far behind the latest heartbeat has stopped sending its own.
SILENT_SECONDS = 2.0
# Loading torch on a fresh machine shows no progress, and can take minutes.
START_SECONDS = 600.0


class Watchdog:
    def __init__(self, limit: float, now: float) -> None:
        self._limit = limit
        self._moved_at = now
        self._beats = 0
        self._ages: Mapping[Heartbeat, float] = {}
        self.has_started = False

    def stuck(self, ages: Mapping[Heartbeat, float], now: float) -> str | None:
        """Takes the latest heartbeats. After too long without progress, says who is stuck."""
        self._ages = ages
        if (beats := sum(heartbeat.beats for heartbeat in ages)) != self._beats:
            self._beats, self._moved_at = beats, now
        limit = self._limit if self.has_started else max(self._limit, START_SECONDS)
        if now - self._moved_at < limit:
            return None
        # One stuck worker leaves all of the others waiting for it in a collective.
        suspects = [f"{beat} has stopped answering" for beat in ages if ages[beat] > SILENT_SECONDS]
        suspects = suspects or [f"{beat} is stuck {beat.task}" for beat in ages if beat.task]
        waiting = f"no step is finishing on {', '.join(map(str, ages)) or 'any worker'}"
        return f"No progress for {limit:g} s: {'; '.join(suspects) or waiting}"

    def silent(self) -> set[int]:
        """The ranks that fell silent before the others."""
        latest = min(self._ages.values(), default=0)
        return {beat.rank for beat, age in self._ages.items() if age - latest > SILENT_SECONDS}

    def name(self, rank: int) -> str:
        return next((str(beat) for beat in self._ages if beat.rank == rank), f"worker {rank}")
