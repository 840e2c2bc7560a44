"""Members as one network: their last hidden layers side by side, under one output layer that blends them."""

from collections.abc import Sequence
from typing import Any

import msgspec
import numpy as np

import flatgrad as fg
from flatgrad.errors import FormatError
from flatgrad.layers.tabular import Ramps
from flatgrad.tables.ensemble.features import FeatureLayout
from flatgrad.tables.ensemble.members import HEAD, Member, Recipe, body
from flatgrad.tables.ensemble.targets import TargetTransform

KEY = "ensemble"


class MemberPlace(msgspec.Struct, frozen=True):
    """A member's place in the network. Its rows of the output weights are its own times `share`."""

    recipe: Recipe
    fold: int
    share: float
    bias: list[float]
    is_trained: bool


class EnsembleRecord(msgspec.Struct, frozen=True):
    """In the model's metadata: what it takes to have the members back."""

    layout: FeatureLayout
    target: TargetTransform
    parts: list[MemberPlace]
    seed: int
    options: dict[str, Any]

    @staticmethod
    def of(net: fg.Network) -> "EnsembleRecord":
        try:
            return msgspec.convert(net.metadata[KEY], EnsembleRecord)
        except msgspec.ValidationError as error:
            raise FormatError(f"The model's metadata {KEY!r} does not describe an ensemble: {error}.") from None


def front_network(width: int, ramps: dict[str, np.ndarray], **placement: Any) -> fg.MultiLayerNetwork:
    net = fg.MultiLayerNetwork([Ramps(ramps["source"].size)], (width,), **placement)
    table: Any = net.param_table
    for key, values in ramps.items():
        table[f"0_{key}"] = values
    return net


def assemble(
    front: fg.MultiLayerNetwork,
    members: Sequence[Member],
    shares: Sequence[float],
    layout: FeatureLayout,
    target: TargetTransform,
) -> fg.ComputationGraph:
    vertices: dict[str, Any] = {"features": (front.layers[0], "table")}
    values, ends = {key.replace("0", "features", 1): view for key, view in front.param_table.items()}, []
    head, factor, shift = target.head()
    weights, bias = [], shift
    for number, (member, share) in enumerate(zip(members, shares, strict=True)):
        vertices |= body(member.recipe, layout, "features", f"{number}.")
        own = {key: member.net.to_numpy(view) for key, view in member.net.param_table.items()}
        ends.append(next(reversed(vertices)))
        weights.append(own.pop(f"{HEAD}_W") * share * factor)
        bias = bias + own.pop(f"{HEAD}_b") * share * factor
        values |= {f"{number}.{key}": view for key, view in own.items()}
    options = {key: front.options[key] for key in ("threads", "device", "precision", "seed")}
    vertices |= {"members": (fg.Merge(), *ends)} if ends[1:] else {}
    vertices[HEAD] = head, next(reversed(vertices))
    net = fg.ComputationGraph({"table": front.input_shape}, vertices, [HEAD], updater=fg.Sgd(1e-4), **options)
    table: Any = net.param_table
    for key, array in (values | {f"{HEAD}_W": np.concatenate(weights), f"{HEAD}_b": bias}).items():
        table[key] = array
    return net


def parts_of(members: Sequence[Member], shares: Sequence[float]) -> list[MemberPlace]:
    return [
        MemberPlace(
            m.recipe,
            m.fold,
            float(share),
            m.net.to_numpy(m.net.param_table[f"{HEAD}_b"])[0].tolist(),
            m.net.iteration > 0,
        )
        for m, share in zip(members, shares, strict=True)
    ]


def take_back(net: fg.Network, description: EnsembleRecord, members: Sequence[Member]) -> None:
    """Give each member its weights from the whole."""
    whole, factor, start = net.param_table, description.target.head()[1], 0
    for number, (member, part) in enumerate(zip(members, description.parts, strict=True)):
        table: Any = member.net.param_table
        for key in table.keys() - {f"{HEAD}_W", f"{HEAD}_b"}:
            table[key] = net.to_numpy(whole[f"{number}.{key}"])
        start, rows = start + part.recipe.widths[-1], slice(start, start + part.recipe.widths[-1])
        table[f"{HEAD}_W"] = net.to_numpy(whole[f"{HEAD}_W"])[rows] / (part.share * factor)
        table[f"{HEAD}_b"], member.net.iteration = part.bias, int(part.is_trained)


def blend(outputs: Sequence[np.ndarray], held_out: fg.Batch, target: TargetTransform) -> np.ndarray:
    """The weights of some outputs that give the least loss. For classes, their sum is a temperature that calibrates."""
    from scipy.optimize import minimize

    stacked, even = np.stack(outputs).astype(np.float64), np.full(len(outputs), 1 / len(outputs))
    judge = fg.MultiLayerNetwork([target.member_head(fg.LossLayer)], stacked.shape[2:], dtype="float64", threads=1)
    labels, weights, rows = held_out.y, held_out.sample_weight, stacked.shape[1]
    factors = np.ones((rows, 1)) if weights is None else weights[:, None]

    def cost(raw: np.ndarray) -> tuple[float, np.ndarray]:
        total = 1 if target.classifies else raw.sum()
        mixed = np.tensordot(shares := raw / total, stacked, 1)
        slope = np.tensordot(stacked, judge.input_gradient(mixed, labels) * factors, 2) / rows
        slope += 4 * (shares - even) / rows  # few rows cannot tell the recipes apart
        loss = judge.score(mixed, labels, sample_weight=weights) + 2 * np.sum((shares - even) ** 2) / rows
        return loss, slope if target.classifies else (slope - slope @ shares) / total

    found = minimize(cost, even, jac=True, bounds=[(1e-4, 3)] * len(even), options={"maxiter": 20}).x
    return found if target.classifies else found / found.sum()
