"""Whether an error for `backpropagate` can have come from the training pass whose gradient is taken."""

import zlib
from collections.abc import Callable
from functools import partial

import numpy as np

from flatgrad.errors import ConfigurationError
from flatgrad.runtime.engine import Engine
from flatgrad.runtime.validation import Examples


class Pairing:
    """Remembers which features were predicted in training mode since the last update.

    Attributes:
        has_inferred: Whether anything was ever predicted at inference.
    """

    def __init__(self, engine: Engine) -> None:
        self._engine, self.has_inferred = engine, False
        self._iteration, self._checksums = 0, set[int]()
        self._has_one_mode = False

    def note_training_pass(self, features: Examples) -> None:
        self._current().add(_checksum(features))

    def check(self, features: Examples) -> None:
        """Refuse if only an inference can have given the error, and it differs from the training pass."""
        if self._has_one_mode or not self.has_inferred or _checksum(features) in self._current():
            return
        engine = self._engine
        with engine.state.lock:
            modes = [engine.activations(features, engine.state.graph.outputs, training=mode) for mode in (False, True)]
        agree: Callable[..., bool] = partial(np.allclose, rtol=1e-4, atol=1e-5, equal_nan=True)
        if not all(map(agree, *modes)):
            raise ConfigurationError(
                "backpropagate runs in training mode, where this network's outputs are not those that predict gave. "
                "To train, take the error from predict(x, training=True). For the gradient at inference, give "
                "backpropagate training=False; for an error that comes from neither, training=True."
            )
        self._has_one_mode = not engine.has_training_mode(features)  # outputs may agree by chance, as at zero weights

    def _current(self) -> set[int]:
        if self._iteration != self._engine.state.iteration:
            self._iteration, self._checksums = self._engine.state.iteration, set()
        return self._checksums


def _checksum(features: Examples) -> int:
    checksum = 0
    for array in features.values():
        checksum = zlib.crc32(np.ascontiguousarray(array).data, checksum)
    return checksum
