"""Threshold encoding (Strom, 2015), with DL4J's default adaptation and clipping."""

from dataclasses import dataclass

import numpy as np

_FEWEST_SENT, _MOST_SENT = 1e-4, 1e-2
_DECAY = 0.5 ** (1 / 20)
_LEAST_THRESHOLD = 1e-12
"""Where the threshold stops falling while there is nothing to send, so that it soon recovers."""
_CLIP_EVERY, _CLIP_THRESHOLDS = 5, 5


@dataclass(frozen=True)
class Message:
    """A step of plus or minus `threshold` for `count` elements of a vector.

    Attributes:
        words: 32-bit integers: for each element its index plus 1, with the step's sign. From a sixteenth of the
            vector on, a bitmap is shorter: a bit per element for the positive steps, then one for the negative.
    """

    threshold: float
    count: int
    words: np.ndarray

    def add_to(self, total: np.ndarray) -> None:
        if _is_sparse(self.count, len(total)):
            words = self.words[: self.count]
            total[np.abs(words) - 1] += np.sign(words).astype(total.dtype) * self.threshold
        else:
            up, down = np.unpackbits(self.words.view(np.uint8), count=2 * len(total)).reshape(2, -1)
            total += (up.astype(total.dtype) - down) * self.threshold


def _is_sparse(count: int, size: int) -> bool:
    return count < size / 16


def count_words(count: int, size: int) -> int:
    """The length of a message for `count` of `size` elements."""
    return count if _is_sparse(count, size) else -(-size // 16)


@dataclass
class ThresholdEncoder:
    """What a worker has not sent yet, and how large an element must be to go."""

    threshold: float
    residual: np.ndarray

    def encode(self, update: np.ndarray, iteration: int) -> Message:
        """Add `update` to the residual, and take one threshold out of each element that reaches it."""
        residual, threshold = self.residual, self._rounded(self.threshold)
        residual += update
        chosen = np.flatnonzero(np.abs(residual) >= threshold)
        signs = np.sign(residual[chosen])
        residual[chosen] -= signs * threshold
        if iteration and iteration % _CLIP_EVERY == 0:
            np.clip(residual, -_CLIP_THRESHOLDS * threshold, _CLIP_THRESHOLDS * threshold, out=residual)

        share = len(chosen) / max(len(residual), 1)
        factor = _DECAY if share < _FEWEST_SENT else 1 / _DECAY if share > _MOST_SENT else 1
        self.threshold = self._rounded(threshold * factor)
        return Message(threshold, len(chosen), _words(chosen, signs, len(residual)))

    def _rounded(self, threshold: float) -> float:
        """To the network's type, in which it is stored."""
        return float(self.residual.dtype.type(max(threshold, _LEAST_THRESHOLD)))


def _words(chosen: np.ndarray, signs: np.ndarray, size: int) -> np.ndarray:
    if _is_sparse(len(chosen), size):
        return (chosen + 1).astype(np.int32) * signs.astype(np.int32)
    bits = np.zeros(32 * count_words(len(chosen), size), bool)
    bits[chosen + size * (signs < 0)] = True
    return np.packbits(bits).view(np.int32)
