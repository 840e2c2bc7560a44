"""The counterpart of `MLPRegressor`."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from sklearn.base import MultiOutputMixin, RegressorMixin
from sklearn.metrics import r2_score
from sklearn.utils import check_array
from sklearn.utils.metaestimators import available_if

from flatgrad.errors import DataError
from flatgrad.functions.activations import Formula
from flatgrad.functions.losses import Loss, LossLike
from flatgrad.layers.output import Head, Output
from flatgrad.sklearn.base import FlatEstimator
from flatgrad.sklearn.objective import HalfPoissonDeviance, HalfSquaredError

_EXACT_LOSSES: dict[Loss | str, Loss] = {"squared_error": HalfSquaredError(), "poisson": HalfPoissonDeviance()}


@dataclass(repr=False, eq=False, kw_only=True)
class FlatRegressor(MultiOutputMixin, RegressorMixin, FlatEstimator):
    """A neural network regressor for one target or several.

    It takes the arguments of `sklearn.neural_network.MLPRegressor`, with the same meaning, and also `dropout`,
    `batch_norm`, `layers` and `threads`: see `Arguments`.

    Args:
        loss: "squared_error" or "poisson" as in scikit-learn, any of flatgrad's losses, or a function.
    """

    loss: LossLike = "squared_error"

    @available_if(FlatEstimator._is_stochastic)
    def partial_fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Train for one epoch."""
        return self._fit(X, y, sample_weight, incremental=True)

    def predict(self, X: Any) -> np.ndarray:
        outputs = self._outputs(X)
        return outputs[:, 0] if self.n_outputs_ == 1 else outputs

    def _read_targets(self, y: np.ndarray, *, first: bool, incremental: bool) -> np.ndarray:
        targets = check_array(y.reshape(len(y), -1), dtype=np.float64, input_name="y")
        if self.loss == "poisson" and targets.min() < 0:
            raise DataError(f'loss="poisson" needs targets of at least 0, but y has {targets.min():g}.')
        return targets

    def _head(self, targets: np.ndarray) -> Head:
        activation = Formula("exp") if self.loss == "poisson" else "identity"
        return Output(targets.shape[1], activation, "mse" if self.loss == "squared_error" else self.loss)

    def _exact_loss(self) -> Loss | None:
        return _EXACT_LOSSES.get(self.loss) if isinstance(self.loss, str) else None

    def _quality(self, targets: np.ndarray, outputs: np.ndarray, weights: np.ndarray | None) -> float:
        return r2_score(targets, outputs, sample_weight=weights) if np.isfinite(outputs).all() else np.nan
