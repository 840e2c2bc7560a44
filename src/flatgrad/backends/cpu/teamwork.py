"""Decides, by timing both, whether a small program runs faster on several threads or on one.

That depends on how quickly cores exchange data and on who else is using them. The results are the same either way.
"""

_ALWAYS_SHARED_SECONDS = 2e-3
_CALLS_PER_TRIAL = 64


class Teamwork:
    """Mostly chooses the way that has been faster, and tries the other for two calls in every `_CALLS_PER_TRIAL`."""

    def __init__(self) -> None:
        self.shares = True
        self._seconds = {True: 0.0, False: 0.0}
        self._calls = 0
        self._has_switched = True

    def record(self, seconds_per_step: float) -> None:
        """Note how the last call went, and set `shares` for the next."""
        self._calls += 1
        if self._has_switched:  # that call also moved the data between caches
            self._has_switched = False
            return
        known = self._seconds[self.shares]
        self._seconds[self.shares] = (known + seconds_per_step) / 2 if known else seconds_per_step
        alone, shared = self._seconds[False], self._seconds[True]
        is_trial = self._calls % _CALLS_PER_TRIAL == 0
        shares = shared > _ALWAYS_SHARED_SECONDS or (shared < alone) != is_trial
        self.shares, self._has_switched = shares, shares != self.shares
