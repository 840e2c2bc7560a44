"""What `FlatClassifier` and `FlatRegressor` share: fitting and the fitted attributes."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from typing import Any, Self

import numpy as np
from scipy import sparse
from sklearn.base import BaseEstimator, ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.exceptions import ConvergenceWarning
from sklearn.model_selection import train_test_split
from sklearn.utils import check_random_state
from sklearn.utils.validation import check_is_fitted, column_or_1d, validate_data

from flatgrad.data.batching import as_rows, checked_sparse
from flatgrad.data.rows import spans
from flatgrad.errors import ConfigurationError, DataError, ShapeError
from flatgrad.functions.activations import Formula, Sigmoid
from flatgrad.functions.losses import Loss
from flatgrad.layers.output import Head
from flatgrad.network.chain_and_graph import MultiLayerNetwork
from flatgrad.sklearn import lbfgs
from flatgrad.sklearn.architecture import build_network, own_head, weights_and_biases
from flatgrad.sklearn.arguments import Arguments
from flatgrad.sklearn.descent import DivergedError, epoch_runner, update_rule
from flatgrad.sklearn.objective import Penalized, is_penalized
from flatgrad.sklearn.rows import TrainingRows, dense_rows, read_weights

_FEATURES: dict[str, Any] = {"accept_sparse": "csr", "dtype": (np.float64, np.float32)}


def _checked(data: Any) -> Any:
    return checked_sparse("The data", data) if sparse.issparse(data) else data


_AUTO_BATCH_SIZE = 200
_LEAST_ADAPTIVE_RATE = 1e-6


class FlatEstimator(Arguments, ClassNamePrefixFeaturesOutMixin, TransformerMixin, BaseEstimator):
    """A multi-layer perceptron with the fitted attributes of scikit-learn's.

    Attributes:
        network_: The fitted `MultiLayerNetwork`. `coefs_` and `intercepts_` are views into its parameters.
    """

    # What the classifier and the regressor define

    def _read_targets(self, y: np.ndarray, *, first: bool, incremental: bool) -> np.ndarray:
        """Checked targets as numbers, with a row per example."""
        raise NotImplementedError

    def _head(self, targets: np.ndarray) -> Head:
        """The output layer, with a loss that a model file can hold."""
        raise NotImplementedError

    def _exact_loss(self) -> Loss | None:
        """scikit-learn's own form of that loss, to train on, if there is one."""
        raise NotImplementedError

    def _training_data(self, targets: np.ndarray, weights: Any, *, incremental: bool) -> tuple[np.ndarray, Any]:
        """The labels that the output layer takes, and the final weights."""
        return targets, weights

    def _strata(self, targets: np.ndarray) -> np.ndarray | None:
        """What the validation split is stratified by."""
        return None

    def _quality(self, targets: np.ndarray, outputs: np.ndarray, weights: np.ndarray | None) -> float:
        """`score`, from the network's outputs."""
        raise NotImplementedError

    # Fitting

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Train from fresh weights or, with `warm_start`, from the present ones."""
        return self._fit(X, y, sample_weight, incremental=False)

    def _is_stochastic(self) -> bool:
        if self.solver == "lbfgs":
            raise AttributeError('partial_fit needs the solver "adam" or "sgd", but it is "lbfgs".')
        return True

    def _fit(self, x: Any, y: Any, sample_weight: Any, *, incremental: bool) -> Self:
        self._validate_params()
        if incremental and self.early_stopping:
            raise ConfigurationError("partial_fit does not support early_stopping=True. Turn it off, or call fit.")
        first = not (hasattr(self, "network_") and (self.warm_start or incremental))
        x, y = validate_data(self, _checked(x), _checked(y), multi_output=True, reset=first, **_FEATURES)
        y = y.toarray() if sparse.issparse(y) else y
        y = column_or_1d(y, warn=True) if y.shape[1:] == (1,) else y
        weights = None if sample_weight is None else read_weights(sample_weight, x)
        targets = self._read_targets(y, first=first, incremental=incremental)
        random_state = check_random_state(self.random_state)
        if first:
            self._start(build_network(self, own_head(self) or self._head(targets), x, random_state))
        labels, weights = self._training_data(targets, weights, incremental=incremental)
        net = self._network()
        if labels.shape[1:] != (needed := (self._fitted_head.loss_function.label_width(self.n_outputs_),)):
            raise ShapeError(f"The output layer takes {needed[0]} label(s) per row, but y gives {labels.shape[1]}.")
        rows = TrainingRows(net, x, labels, weights)
        if self.solver == "lbfgs":
            self._fit_lbfgs(rows)
        else:
            self._fit_stochastic(rows, targets, random_state, incremental=incremental)
        return self

    def _start(self, net: MultiLayerNetwork) -> None:
        if len(net.output_shape) != 1:
            raise ShapeError(f"The layers must end in one row per example, but give the shape {net.output_shape}.")
        self.network_ = net
        self._link_views()
        self.n_layers_, self.n_outputs_ = len(self.coefs_) + 1, net.output_shape[0]
        activation = vars(self._fitted_head)["activation"]
        name = activation.name if isinstance(activation, Formula) else type(activation).__name__.lower()
        self.out_activation_ = "logistic" if activation == Sigmoid() else name
        self._n_features_out = int(np.prod(net.shape_of(net.graph.order[-2])))
        self.n_iter_ = self.t_ = self._stalled_epochs = 0
        self._learner: MultiLayerNetwork | None = None
        self._learner_alpha = self.alpha
        self._best_params: np.ndarray | None = None
        for name in ("loss_curve_", "best_loss_", "validation_scores_", "best_validation_score_"):
            self.__dict__.pop(name, None)

    @property
    def _fitted_head(self) -> Head:
        return next(iter(self.network_.graph.heads.values()))

    def _twin(self, alpha: float, **options: Any) -> MultiLayerNetwork:
        """A network on the same parameter vector, whose loss and penalty are scikit-learn's."""
        net = self.network_
        layers = net.layers
        if not own_head(self) and (loss := self._exact_loss()):
            layers[-1] = layers[-1].with_core(loss=loss)
        for i, node in enumerate(net.graph.nodes.values()):
            if alpha and any(is_penalized(param.spec) for param in node.params):
                layers[i] = Penalized(layers[i], alpha)
        options |= {"seed": net.seed, "dtype": net.dtype, "threads": self.threads, "params": net.params}
        return MultiLayerNetwork(layers, net.input_shape, **options)

    def _fit_lbfgs(self, rows: TrainingRows) -> None:
        limits = {"maxiter": self.max_iter, "maxfun": self.max_fun, "gtol": self.tol}
        result = lbfgs.minimize(self._twin(0, minibatch=False), rows, self.alpha, **limits)
        self.n_iter_, self.loss_ = min(result.nit, self.max_iter), result.fun
        if not result.success:
            self._warn_unconverged(f"lbfgs failed to converge after {result.nit} iterations: {result.message}.")

    def _fit_stochastic(
        self, rows: TrainingRows, targets: np.ndarray, random_state: np.random.RandomState, *, incremental: bool
    ) -> None:
        learner = self._prepare_learner(resume=incremental)
        order, validate = np.arange(len(rows)), None
        if self.early_stopping:
            order, validate = self._hold_out(rows, targets, random_state)
        self._start_records()
        run_epoch = epoch_runner(learner, rows, order, self._batch_size(len(order)))
        self.n_iter_ = 0
        try:
            while self.n_iter_ < (1 if incremental else self.max_iter):
                if self.shuffle:
                    random_state.shuffle(order)
                self._record_epoch(run_epoch(), len(order), validate)
                if not self._adjust_rate(learner):
                    break
            else:
                if not incremental:
                    self._warn_unconverged(
                        f"Stochastic Optimizer: Maximum iterations ({self.max_iter}) reached "
                        "and the optimization hasn't converged yet."
                    )
        except KeyboardInterrupt:
            warnings.warn("Training interrupted by user.", stacklevel=4)
        except DivergedError:
            if not (validate and self._best_params is not None):
                raise
            self._warn_unconverged("Training diverged, so the best epoch's weights are kept. Lower learning_rate_init.")
        if validate and self._best_params is not None:
            self.network_.params = self._best_params

    def _prepare_learner(self, *, resume: bool) -> MultiLayerNetwork:
        """The network that trains. As in scikit-learn, only `partial_fit` keeps the solver's state."""
        old = self._learner if resume else None
        if old is None:
            self._rule = update_rule(self)
        elif self._learner_alpha == self.alpha and old.params is self.network_.params:
            return old
        learner = self._twin(self.alpha, updater=self._rule, updater_state=old and old.updater.state)
        if old is not None:
            learner.iteration, learner.epoch = old.iteration, old.epoch
        self._learner, self._learner_alpha = learner, self.alpha
        return learner

    def _hold_out(
        self, rows: TrainingRows, targets: np.ndarray, random_state: np.random.RandomState
    ) -> tuple[np.ndarray, Callable[[], float]]:
        """The rows to train on, and a function that scores the others."""
        order, held = train_test_split(
            np.arange(len(rows)),
            test_size=self.validation_fraction,
            stratify=self._strata(targets),
            random_state=random_state,
        )
        if len(held) < 2:
            raise DataError("The validation set is too small. Raise validation_fraction, or give more rows.")
        x, truth, weights = rows.x[held], targets[held], None if rows.weights is None else rows.weights[held]
        return order, lambda: self._quality(truth, self._forward(x, self.network_.predict), weights)

    def _batch_size(self, rows: int) -> int:
        if isinstance(self.batch_size, str):
            return min(_AUTO_BATCH_SIZE, rows)
        if self.batch_size > rows:
            warnings.warn(f"batch_size is larger than the sample size, so it is clipped to {rows}.", stacklevel=5)
        return min(int(self.batch_size), rows)

    def _start_records(self) -> None:
        """Begin the curves, unless this fit goes on from one that watched the same score."""
        if not hasattr(self, "loss_curve_"):
            self.loss_curve_: list[float] = []
        elif self.early_stopping == (self.validation_scores_ is not None):
            return
        self.best_loss_: Any = None if self.early_stopping else np.inf
        self.best_validation_score_: Any = -np.inf if self.early_stopping else None
        self.validation_scores_: Any = [] if self.early_stopping else None

    def _record_epoch(self, loss: float, rows: int, validate: Callable[[], float] | None) -> None:
        self.n_iter_ += 1
        self.t_ += rows
        self.loss_ = loss
        self.loss_curve_.append(loss)
        if self.verbose:
            print(f"Iteration {self.n_iter_}, loss = {loss:.8f}")
        if validate is None:
            gain = self.best_loss_ - loss
            self.best_loss_ = min(self.best_loss_, loss)
        else:
            score = validate()
            self.validation_scores_.append(score)
            if self.verbose:
                print(f"Validation score: {score:f}")
            if (gain := score - self.best_validation_score_) > 0:
                self.best_validation_score_, self._best_params = score, self.network_.params.copy()
        self._stalled_epochs = 0 if gain >= self.tol else self._stalled_epochs + 1

    def _adjust_rate(self, learner: MultiLayerNetwork) -> bool:
        """Move the schedule of `update_rule` on after an epoch. Returns whether to go on training."""
        schedule = self.learning_rate if self.solver == "sgd" else "constant"
        if schedule == "invscaling":
            learner.epoch = self.t_
        if self._stalled_epochs <= self.n_iter_no_change:
            return True
        slows_down = schedule == "adaptive" and bool(self._rule.rate_at(0, learner.epoch) > _LEAST_ADAPTIVE_RATE)
        if slows_down:
            learner.epoch, self._stalled_epochs = learner.epoch + 1, 0
        if self.verbose:
            watched = "validation score" if self.early_stopping else "training loss"
            action = f"The learning rate is now {self._rule.rate_at(0, learner.epoch):g}" if slows_down else "Stopping"
            print(f"The {watched} gained less than tol={self.tol:g} in {self.n_iter_no_change} epochs. {action}.")
        return slows_down

    @staticmethod
    def _warn_unconverged(message: str) -> None:
        warnings.warn(message, ConvergenceWarning, stacklevel=5)

    # Using the fitted network

    def _link_views(self) -> None:
        self.coefs_, self.intercepts_ = weights_and_biases(self.network_)
        self._views = [*self.coefs_, *self.intercepts_]

    def _network(self) -> MultiLayerNetwork:
        """The network, holding any arrays that the user has put into `coefs_` or `intercepts_`."""
        check_is_fitted(self, "network_")
        arrays = [*self.coefs_, *self.intercepts_]
        if list(map(id, arrays)) != list(map(id, self._views)):
            if (given := [np.shape(array) for array in arrays]) != (needed := [view.shape for view in self._views]):
                raise ShapeError(f"coefs_ and intercepts_ must have the shapes {needed}, but have {given}.")
            for view, array in zip(self._views, arrays, strict=True):
                view[...] = array
            self._link_views()
        return self.network_

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Pickling turns views into copies."""
        super().__setstate__(state)
        if hasattr(self, "network_"):
            weights, biases = weights_and_biases(self.network_)
            self._views = [*weights, *biases]
            self._network()

    def _forward(self, x: Any, compute: Callable[[Any], np.ndarray]) -> np.ndarray:
        if sparse.issparse(x):
            return np.concatenate([compute(x[span]) for span in spans(x.shape[0], dense_rows(x))])
        return compute(x)

    def _outputs(self, x: Any) -> np.ndarray:
        net = self._network()
        return self._forward(validate_data(self, _checked(x), reset=False, **_FEATURES), net.predict)

    def transform(self, X: Any) -> np.ndarray:
        """What the output layer sees: the last hidden layer's activations. `network_.activations` gives any other's."""
        net = self._network()
        last = net.graph.order[-2]

        def hidden(x: Any) -> np.ndarray:
            values = as_rows("x", x, net.dtype) if last == net.INPUT else net.activations(x, last)
            return values.reshape(len(values), -1)

        return self._forward(validate_data(self, _checked(X), reset=False, **_FEATURES), hidden)

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "network_")

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags
