"""What a network's outputs say about classes, and the outputs as the columns of a table with one row per example."""

import math
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Literal, Self

import numpy as np

from flatgrad.functions import losses
from flatgrad.functions.activations import HardSigmoid, LogSoftmax, Sigmoid, Softmax
from flatgrad.layers.output import Wiring, core_of, last_activation

OutputColumns = dict[str, np.ndarray]


@dataclass(frozen=True)
class ClassScores:
    """How to read one output of a network as a score for each class.

    Attributes:
        link: What makes probabilities of the outputs: "identity" if they are that already, and None if nothing does.
        threshold: The score above which a single output, or one label of several, means "yes".
        decision: Of two classes, one and the probability from which it is chosen, in place of the likelier.
    """

    link: Literal["identity", "softmax", "sigmoid"] | None
    threshold: float = 0.5
    decision: tuple[int, float] | None = None

    @classmethod
    def of(cls, wiring: Wiring, output: str) -> Self:
        activation = last_activation(wiring, output)
        loss = getattr(core_of(wiring[output][0]), "loss_function", None)
        if isinstance(activation, Softmax | Sigmoid | HardSigmoid):
            return cls("identity")
        if isinstance(activation, LogSoftmax) or isinstance(loss, losses.LogitCrossEntropy):
            return cls("softmax")
        if isinstance(loss, losses.LogitBinaryXENT):
            return cls("sigmoid")
        if activation is None and isinstance(loss, losses.MCXENT | losses.BinaryXENT | losses.KLD | losses.FMeasure):
            return cls("identity")  # the network's input, which such a loss takes for probabilities
        return cls(None, 0.0 if isinstance(loss, losses.Hinge | losses.SquaredHinge | losses.MultiLabel) else 0.5)

    def scores(self, outputs: np.ndarray, axis: int = 1) -> np.ndarray:
        """The outputs through the link, in float64, where confident logits still differ."""
        if self.link in ("identity", None):
            return outputs
        from scipy.special import expit, softmax

        logits = outputs.astype(np.float64)
        return softmax(logits, axis) if self.link == "softmax" else expit(logits)

    def chosen(self, scores: np.ndarray) -> np.ndarray:
        """The index of each case's class, from `(N, classes, ...)` scores."""
        if self.decision is None or scores.shape[1] != 2:
            return scores.argmax(axis=1)
        positive, probability = self.decision
        return np.where(scores[:, positive].astype(np.float64) >= probability, positive, 1 - positive)

    def per_class(self, outputs: np.ndarray) -> np.ndarray:
        """`(N, classes, ...)` scores for a choice of one class. With a link, they are probabilities that add up to 1.

        A single output is that of the second of two classes.
        """
        scores = self.scores(outputs)
        if scores.shape[1] == 1:
            return np.concatenate([2 * self.threshold - scores, scores], axis=1)
        if self.link is None or np.allclose(scores.sum(1), 1, atol=1e-4):
            return scores
        scores = scores + np.finfo(scores.dtype).tiny  # each class against the rest, as in scikit-learn
        return scores / scores.sum(1, keepdims=True)


def class_columns(
    heading: str, outputs: np.ndarray, names: Sequence[str] | None, reading: ClassScores, *, probabilities: bool
) -> OutputColumns:
    """The chosen class of `(N, classes, ...)` outputs and, with `probabilities`, a column for each class."""
    scores = reading.per_class(outputs)
    labels = np.arange(scores.shape[1]) if names is None else np.array(names, dtype=object)
    columns = value_columns(heading, labels[reading.chosen(scores)])
    return joined(columns, score_columns(scores, names, reading).items()) if probabilities else columns


def score_columns(scores: np.ndarray, names: Sequence[str] | None, reading: ClassScores) -> OutputColumns:
    """A column "p(name)" for each class or label, or "score(name)" where the scores are no probabilities."""
    kind, labels = "p" if reading.link else "score", range(scores.shape[1]) if names is None else names
    parts = (value_columns(f"{kind}({label})", scores[:, index]) for index, label in enumerate(labels))
    return joined({}, (column for part in parts for column in part.items()))


def value_columns(heading: str, values: np.ndarray, names: Sequence[str] | None = None) -> OutputColumns:
    """One column for each value of an example. Without fitting `names`, they are called by their indices."""
    flat = values.reshape(len(values), math.prod(values.shape[1:]))
    if names is None or len(names) != flat.shape[1]:
        indices = ["_".join(map(str, index)) for index in np.ndindex(values.shape[1:])]
        names = [heading] if len(indices) == 1 else [f"{heading}_{index}" for index in indices]
    return joined({}, zip(names, flat.T, strict=True))


def joined(
    columns: OutputColumns, more: Iterable[tuple[str, np.ndarray]], reserved: Collection[str] = ()
) -> OutputColumns:
    """All the columns. One of `more` whose name is taken or `reserved` gets a number, as in "y_1 (2)"."""
    result = dict(columns)
    for name, values in more:
        key, number = name, 1
        while key in result or key in reserved:
            key = f"{name} ({(number := number + 1)})"
        result[key] = values
    return result
