"""Members as one network: their last hidden layers side by side, under one output layer that blends them."""

from collections.abc import Sequence
from typing import Any

import msgspec
import numpy as np

import flatgrad as fg
from flatgrad.layers.tabular import Ramps
from flatgrad.network.records import Record
from flatgrad.tables.ensemble.features import Feature, FeatureLayout
from flatgrad.tables.ensemble.members import HEAD, Member, Recipe, body, levels_of
from flatgrad.tables.ensemble.targets import TargetTransform


class MemberPlace(msgspec.Struct, frozen=True):
    """A member's place in the network. Its rows of the output weights are its own times `share`."""

    recipe: Recipe
    fold: int
    share: float
    bias: list[float]
    is_trained: bool


class EnsembleRecord(msgspec.Struct, frozen=True):
    """What it takes to have the members back."""

    layout: FeatureLayout
    target: TargetTransform
    parts: list[MemberPlace]
    seed: int
    options: dict[str, Any]


ENSEMBLE = Record("ensemble", EnsembleRecord)


def front_network(width: int, features: Sequence[Feature], **placement: Any) -> fg.MultiLayerNetwork:
    net = fg.MultiLayerNetwork([Ramps(len(features), bounded=True)], (width,), **placement)
    table: Any = net.param_table
    for key, values in zip(Feature._fields, np.array(features).T, strict=True):
        table[f"0_{key}"] = values
    return net


def features_of(net: fg.Network) -> list[Feature]:
    keys = (key for field in Feature._fields if (key := f"features_{field}") in net.param_table)
    return [Feature(*values) for values in np.vstack([net.to_numpy(net.param_table[key]) for key in keys]).T.tolist()]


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
        vertices |= body(member.recipe, layout, levels_of(member.net), f"{number}.")
        own = {key: member.net.to_numpy(view) for key, view in member.net.param_table.items()}
        ends.append(next(reversed(vertices)))
        weights.append(own.pop(f"{HEAD}_W") * share * factor)
        bias = bias + own.pop(f"{HEAD}_b") * share * factor
        values |= {f"{number}.{key}": view for key, view in own.items()}
    if target.trends:
        lines = front_network(front.input_shape[0], [trend.feature for trend in target.trends])
        vertices["trends"], ends = (lines.layers[0], "table"), [*ends, "trends"]
        values |= {key.replace("0", "trends", 1): view for key, view in lines.param_table.items()}
        weights.append(np.array([trend.rise for trend in target.trends]))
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
    """Give each member its weights from the whole. Features that have been added after the flags start at 0."""
    whole, factor, start = net.param_table, description.target.head()[1], 0
    for number, (member, part) in enumerate(zip(members, description.parts, strict=True)):
        table: Any = member.net.param_table
        for key in table.keys() - {f"{HEAD}_W", f"{HEAD}_b"}:
            values = net.to_numpy(whole[f"{number}.{key}"])
            table[key] = (
                np.insert(values, [description.layout.plain] * added, 0, 0)
                if (added := len(table[key]) - len(values))
                else values
            )
        start, rows = start + part.recipe.widths[-1], slice(start, start + part.recipe.widths[-1])
        table[f"{HEAD}_W"] = net.to_numpy(whole[f"{HEAD}_W"])[rows] / (part.share * factor)
        table[f"{HEAD}_b"], member.net.iteration = part.bias, int(part.is_trained)


def blend(outputs: Sequence[np.ndarray], held_out: fg.Batch, target: TargetTransform) -> np.ndarray:
    """The weights of some outputs that give the least loss. For classes, their sum is a temperature that calibrates."""
    from scipy.optimize import minimize

    stacked, even = np.stack(outputs).astype(np.float64), np.full(len(outputs), 1 / len(outputs))
    judge = fg.MultiLayerNetwork([target.member_head(fg.LossLayer)], stacked.shape[2:], dtype="float64", threads=1)
    labels, weights, rows = held_out.y, held_out.sample_weight, stacked.shape[1]
    if target.classifies:  # as in Platt's scaling: n rows without a mistake do not show that the next has none
        labels = (rows * np.eye(stacked.shape[2])[labels] + 1 / stacked.shape[2]) / (rows + 1)
    factors = np.ones((rows, 1)) if weights is None else weights[:, None]
    # Log loss is a likelihood as it is. Errors in numbers count by how they compare with those that are left.
    unit = 1 if not target.is_linear else min(judge.score(own, labels, sample_weight=weights) for own in stacked) or 1

    # Few rows cannot tell the recipes apart. With many classes, the loss hangs on the few that are mistaken.
    pull = float(np.clip(stacked.shape[2] * target.classifies, 2, 8)) / rows

    def cost(raw: np.ndarray) -> tuple[float, np.ndarray]:
        total = 1 if target.classifies else raw.sum()
        mixed = np.tensordot(shares := raw / total, stacked, 1)
        slope = np.tensordot(stacked, judge.input_gradient(mixed, labels) * factors, 2) / rows / unit
        slope += 2 * pull * (shares - even)
        loss = judge.score(mixed, labels, sample_weight=weights) / unit + pull * np.sum((shares - even) ** 2)
        return loss, slope if target.classifies else (slope - slope @ shares) / total

    found = minimize(cost, even, jac=True, bounds=[(1e-4, 3)] * len(even), options={"maxiter": 20}).x
    return found if target.classifies else found / found.sum()
