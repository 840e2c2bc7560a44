"""The counterpart of `MLPClassifier`."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import numpy as np
from sklearn.base import ClassifierMixin
from sklearn.utils.class_weight import compute_class_weight, compute_sample_weight
from sklearn.utils.metaestimators import available_if
from sklearn.utils.multiclass import check_classification_targets, type_of_target, unique_labels

from flatgrad.data.batching import check_weights
from flatgrad.data.predictions import ClassScores
from flatgrad.errors import ConfigurationError, DataError
from flatgrad.functions import losses
from flatgrad.layers.output import Head, Output
from flatgrad.network.chain_and_graph import MultiLayerNetwork
from flatgrad.sklearn.architecture import own_head
from flatgrad.sklearn.base import FlatEstimator
from flatgrad.sklearn.objective import LogisticLoss

_LOG_LOSS = "log_loss"


@dataclass(repr=False, eq=False, kw_only=True)
class FlatClassifier(ClassifierMixin, FlatEstimator):
    """A neural network classifier for binary, multi-class and multi-label targets.

    It takes the arguments of `sklearn.neural_network.MLPClassifier`, with the same meaning, and also `dropout`,
    `batch_norm`, `layers` and `threads`: see `Arguments`.

    Args:
        loss: "log_loss", any of flatgrad's losses, or a function. With a hinge loss there are no probabilities.
        class_weight: A weight by class label, or "balanced". For multi-label targets, a list with a dict per label.
    """

    loss: losses.LossLike = _LOG_LOSS
    class_weight: Mapping[Any, float] | list[Mapping[int, float]] | str | None = None

    _parameter_constraints: ClassVar[dict[str, Any]] = FlatEstimator._parameter_constraints | {
        "class_weight": [dict, list, str, None]
    }

    @available_if(FlatEstimator._is_stochastic)
    def partial_fit(self, X: Any, y: Any, sample_weight: Any = None, classes: Any = None) -> Self:
        """Train for one epoch. The first call needs all `classes` that will ever occur."""
        if not hasattr(self, "network_"):
            if classes is None:
                raise DataError("classes must be passed on the first call to partial_fit, as in classes=np.unique(y).")
            self.classes_ = unique_labels(classes)
        elif classes is not None and not np.array_equal(unique_labels(classes), self.classes_):
            raise DataError(f"classes is {classes!r}, but must be the same as on the first call: {self.classes_}.")
        return self._fit(X, y, sample_weight, incremental=True)

    def predict(self, X: Any) -> np.ndarray:
        """The class of each row or, for multi-label targets, 0 or 1 for each label."""
        decisions = self._decisions(self._outputs(X))
        return decisions if self._is_multilabel else self.classes_[decisions]

    @property
    def _reading(self) -> ClassScores:
        graph = self.network_.graph
        return ClassScores.of(graph.wiring, graph.outputs[0])

    def _has_probabilities(self) -> bool:
        if hasattr(self, "network_"):
            return self._reading.link is not None
        if head := own_head(self):
            return ClassScores.of({"head": (head, ("x",))}, "head").link is not None
        return self.loss == _LOG_LOSS or not _is_margin(losses.as_loss(self.loss))

    @available_if(_has_probabilities)
    def predict_proba(self, X: Any) -> np.ndarray:
        """A probability for each of `classes_`."""
        outputs = self._outputs(X)
        if self.out_activation_ == "softmax":
            return outputs
        return self._reading.scores(outputs) if self._is_multilabel else self._reading.per_class(outputs)

    @available_if(_has_probabilities)
    def predict_log_proba(self, X: Any) -> np.ndarray:
        return np.log(self.predict_proba(X))

    @available_if(lambda self: not self._has_probabilities())
    def decision_function(self, X: Any) -> np.ndarray:
        """A margin for each of `classes_`; with two classes, for the second."""
        margins = self._outputs(X) - self._reading.threshold
        if self._is_multilabel or self.n_outputs_ > 2:
            return margins
        return margins[:, 0] if self.n_outputs_ == 1 else margins[:, 1] - margins[:, 0]

    def _decisions(self, outputs: np.ndarray) -> np.ndarray:
        """Class indices, or the label indicators."""
        if self.n_outputs_ > 1 and not self._is_multilabel:
            return outputs.argmax(1)
        reading = self._reading
        is_positive = (reading.scores(outputs) > reading.threshold).astype(int)
        return is_positive if self._is_multilabel else np.minimum(is_positive[:, 0], len(self.classes_) - 1)

    def _read_targets(self, y: np.ndarray, *, first: bool, incremental: bool) -> np.ndarray:
        check_classification_targets(y)
        if y.ndim == 2 and type_of_target(y) != "multilabel-indicator":
            raise DataError("Multioutput target data is not supported: y must be one column, or hold only 0 and 1.")
        present = np.arange(y.shape[1]) if y.ndim == 2 else np.unique(y)
        if first:
            self._is_multilabel = y.ndim == 2
            if self._is_multilabel or not incremental:
                self.classes_ = present
        elif self._is_multilabel != (y.ndim == 2):
            raise DataError(f"y has shape {y.shape}, which is another kind of target than in the earlier call.")
        elif not incremental and not np.array_equal(present, self.classes_):
            raise DataError(f"warm_start needs the same classes as before, {self.classes_}, but y has {present}.")
        if not set(present.tolist()) <= set(self.classes_.tolist()):
            raise DataError(f"y has classes not in classes_: it has {present}, but classes_ is {self.classes_}.")
        return (y > 0).astype(int) if self._is_multilabel else np.searchsorted(self.classes_, y)

    def _start(self, net: MultiLayerNetwork) -> None:
        super()._start(net)
        if not self._is_multilabel and len(self.classes_) == max(self.n_outputs_, 2):  # for the commands and ONNX
            labels = self.classes_.astype(int) if self.classes_.dtype.kind == "f" else self.classes_
            net.metadata["class_names"] = list(map(str, labels.tolist()))

    def _head(self, targets: np.ndarray) -> Head:
        width = len(self.classes_)
        if self.loss == _LOG_LOSS:
            if self._is_multilabel or width <= 2:
                return Output(width if self._is_multilabel else 1, "sigmoid", "xent")
            return Output(width)
        loss = losses.as_loss(self.loss)
        if self._is_multilabel and isinstance(loss, losses.MCXENT | losses.LogitCrossEntropy):
            raise ConfigurationError(f'loss={self.loss!r} chooses one class, but y is multi-label. Use "log_loss".')
        if _is_margin(loss) or isinstance(loss, losses.LogitCrossEntropy | losses.LogitBinaryXENT):
            return Output(width, "identity", loss)
        are_independent = self._is_multilabel or isinstance(loss, losses.BinaryXENT)
        return Output(width, "sigmoid" if are_independent else "softmax", loss)

    def _exact_loss(self) -> losses.Loss | None:
        if self.loss != _LOG_LOSS:
            return None
        kind = losses.MCXENT if self.out_activation_ == "softmax" else LogisticLoss
        return kind(clip_eps=float(np.finfo(self.network_.dtype).eps))

    def _training_data(self, targets: np.ndarray, weights: Any, *, incremental: bool) -> tuple[np.ndarray, Any]:
        if self.class_weight is not None:
            factors = self._class_factors(targets, weights, incremental)
            check_weights("Each row's class_weight", factors)
            weights = factors if weights is None else factors * weights
        is_positive: np.ndarray
        if self._is_multilabel:
            is_positive = targets > 0
        else:
            is_one_output = self.n_outputs_ == 1 and len(self.classes_) <= 2
            is_positive = targets[:, None] == ([1] if is_one_output else np.arange(len(self.classes_)))
        labels = np.full(is_positive.shape, self._fitted_head.loss_function.negative_label, self.network_.dtype)
        labels[is_positive] = 1
        return labels, weights

    def _class_factors(self, targets: np.ndarray, weights: Any, incremental: bool) -> np.ndarray:
        if incremental and self.class_weight == "balanced":
            raise ConfigurationError(
                'partial_fit sees too little data for class_weight="balanced". '
                "Pass a dict instead, from sklearn.utils.class_weight.compute_class_weight."
            )
        if self._is_multilabel:
            return compute_sample_weight(self.class_weight, targets)
        y = self.classes_[targets]
        with np.errstate(divide="ignore"):  # a class whose rows all have weight 0 cannot be balanced, and need not be
            factors = compute_class_weight(self.class_weight, classes=self.classes_, y=y, sample_weight=weights)
        return np.where(np.isinf(factors), 0, factors)[targets]

    def _strata(self, targets: np.ndarray) -> np.ndarray | None:
        if self.n_outputs_ > 1:
            return None
        if (counts := np.bincount(targets.ravel())).size > 1 and 1 in counts:
            raise DataError(
                f"early_stopping holds out rows of each class, but the classes {self.classes_[counts == 1].tolist()} "
                "have only 1 member. Give more rows, or turn it off."
            )
        return targets

    def _quality(self, targets: np.ndarray, outputs: np.ndarray, weights: np.ndarray | None) -> float:
        is_right = (self._decisions(outputs) == targets).reshape(len(targets), -1).all(1)
        return float(np.average(is_right, weights=weights))

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label = True
        return tags


def _is_margin(loss: losses.Loss) -> bool:
    return loss.negative_label < 0 or isinstance(loss, losses.MultiLabel)
