"""The solver "lbfgs": SciPy's L-BFGS-B on the flat parameter vector."""

from typing import Any

import numpy as np
from scipy import optimize

from flatgrad.data.rows import spans
from flatgrad.errors import ConfigurationError, DataError
from flatgrad.network.chain_and_graph import MultiLayerNetwork
from flatgrad.sklearn.descent import NOT_FINITE
from flatgrad.sklearn.objective import is_penalized
from flatgrad.sklearn.rows import TrainingRows, dense_rows
from flatgrad.updaters.settings import Regularization


def minimize(net: MultiLayerNetwork, rows: TrainingRows, alpha: float, **options: Any) -> optimize.OptimizeResult:
    """Leave the best parameters in `net`, whose score must be a sum over examples."""
    _check_smooth(net)
    penalty = np.zeros(net.n_params)
    for param in net.graph.params:
        penalty[param.start : param.stop] = alpha * is_penalized(param.spec)
    total_weight = len(rows) if rows.weights is None else rows.weights.sum(dtype=np.float64)

    def loss_and_gradient(params: np.ndarray) -> tuple[float, np.ndarray]:
        net.params = params
        gradient = penalty * params
        loss = (gradient * params).sum() / 2
        for examples in [rows.whole] if rows.whole else map(rows.take, spans(len(rows), dense_rows(rows.x))):
            loss += net.engine.gradients(examples, training=True)
            gradient += net.gradients
        return loss / total_weight, gradient / total_weight

    start = net.params.astype(np.float64)
    result = optimize.minimize(loss_and_gradient, start, method="L-BFGS-B", jac=True, options=options)
    net.params = result.x
    if not (np.isfinite(result.fun) and np.isfinite(net.params).all()):
        raise DataError(NOT_FINITE)
    return result


def _check_smooth(net: MultiLayerNetwork) -> None:
    """A line search needs a loss that is one fixed function of the parameters, and its true gradient."""
    for group in net.graph.groups:
        trained = [param.spec for param in group.params if not param.spec.frozen]
        obstacles = {
            "dropout or noise": any(getattr(group.settings, name) for name in ("dropout", "weight_noise")),
            "running statistics": any(spec.self_updating for spec in trained),
            "constraints": group.settings.constraints,
            "regularization of its own": any(group.settings.regularization_for(s) != Regularization() for s in trained),
        }
        for obstacle, is_present in obstacles.items():
            if is_present:
                raise ConfigurationError(
                    f'solver="lbfgs" cannot train layer {group.name} ({type(group.settings).__name__}), '
                    f'which has {obstacle}. Use solver="adam" or "sgd".'
                )
