"""Decides, by timing both, whether a small program runs faster on several threads or on one.

That depends on how quickly cores exchange data and on who else is using them. The results are the same either way.
"""

_ALWAYS_SHARED_SECONDS = 2e-3
_CALLS_PER_TRIAL = 64
_SECONDS_PER_TRIAL = 0.05
"""Trials are rarer among very short calls, as waking a thread takes as long as several of those."""
_PAUSES_PER_LEAD = 10
"""They are also rarer the further sharing leads, as they then cost more and seldom change the choice."""


class ThreadAutotuner:
    """Keeps to the way that has been faster, and now and then tries the other for two calls.

    A core's speed drifts, so a trial is compared only with the call just before it.
    """

    def __init__(self) -> None:
        self.shares = True
        self._lead = 0.0  # of sharing over working alone
        self._usual_seconds = 0.0
        self._calls, self._next_trial = 0, 2
        self._has_switched = True

    def record(self, seconds: float, steps: int) -> None:
        """Note how the last call went, and set `shares` for the next."""
        self._calls += 1
        seconds_per_step = seconds / (steps or 1)
        if self._has_switched:  # that call also moved the data between caches
            self._has_switched = False
        elif self.shares != (self._lead >= 0):  # a trial
            gain = (self._usual_seconds - seconds_per_step) / (self._usual_seconds + seconds_per_step + 1e-9)
            self._lead = self._lead / 2 + (gain if self.shares else -gain)
            self._switch_to(self._lead >= 0)
        elif self._calls >= self._next_trial and not (self.shares and seconds_per_step > _ALWAYS_SHARED_SECONDS):
            self._usual_seconds = seconds_per_step
            pause = max(_CALLS_PER_TRIAL, int(_SECONDS_PER_TRIAL / (seconds + 1e-6)))
            pause *= 1 + int(_PAUSES_PER_LEAD * max(self._lead, 0))
            self._next_trial = min(4 * self._calls, self._calls + pause)
            self._switch_to(not self.shares)

    def _switch_to(self, shares: bool) -> None:
        self.shares, self._has_switched = shares, shares != self.shares
