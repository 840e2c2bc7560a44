"""The small networks of an ensemble: their settings, their layers, and the training of one."""

import math
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import msgspec
import numpy as np

import flatgrad as fg
from flatgrad.auto.findings import padded
from flatgrad.data.rows import take
from flatgrad.functions.activations import Bounded
from flatgrad.layers.tabular import Forest, Tokens, Waves
from flatgrad.tables.ensemble.boosting import boost
from flatgrad.tables.ensemble.extra_trees import boost_extra_trees
from flatgrad.tables.ensemble.features import FeatureLayout
from flatgrad.tables.ensemble.targets import TargetTransform

HEAD, FOREST = "out", "forest"

_MOST_OUTPUTS_OF_TREES, _MOST_ROUNDS, _MOST_TREES = 10, 200, 400
_FEW_ROWS, _MANY_ROWS, _MANY_NUMBERS = 1500, 8000, 16
_MOST_RANDOMIZED_TREES, _MOST_OUTPUTS_OF_RANDOMIZED_TREES = 150, 30
_MICRO_BATCH = 64
_CHECKS, _TEMPERATURES = 30, np.array([1, 0.85, 0.7, 0.55], np.float32)


class Recipe(msgspec.Struct, frozen=True):
    """The settings of some members.

    Attributes:
        waves, spread: The periodic features for each number, and the deviation of their first frequencies.
        passes: The epochs for a table of 10,000 rows. Larger tables get fewer.
        leaves: Unless 0, the members are boosted trees of so many leaves, and their one width is that of the outputs.
        split_features: The share of the features that a tree tries for each split.
        is_randomized: Whether the trees have random thresholds, and each serves all classes.
    """

    widths: tuple[int, ...]
    dropout: float = 0.0
    rate: float = 1e-2
    decay: float = 0.02
    waves: int = 0
    ramps: bool = True
    spread: float = 1
    passes: float = 36
    token_width: int = 8
    token_rate: float = 1e-2
    leaves: int = 0
    split_features: float = 0.35
    is_randomized: bool = False


def portfolio(layout: FeatureLayout, target: TargetTransform, rows: int) -> list[Recipe]:
    """Chosen on public tables, where each was the best on some. Dropout blurs the exact relations of a regression."""
    classifies, outputs = target.classifies, len(target.start)
    widths = (128, 128) if classifies and outputs > 2 else (96, 64)  # narrower is faster, but loses on many classes
    text = sum(bag.stop - bag.start for bag in layout.bags if bag.stop - bag.start > 2)
    if text > 4 * layout.dense:  # text is learned, and then overfitted, in a few epochs
        return [Recipe(widths, 0.2, rate=5e-3, passes=6, token_width=16, token_rate=5e-3, waves=4)]
    # Small trees find a few exact rules, and large ones many small effects. Each output has trees of its own.
    trees = [Recipe((outputs,), rate=0.25, leaves=7, split_features=0.7)] * (outputs <= _MOST_OUTPUTS_OF_TREES)
    rate, leaves = (0.15, 12) if rows < _FEW_ROWS else (0.12, 24) if rows < _MANY_ROWS else (0.15, 40)
    trees += [Recipe((outputs,), rate=rate, leaves=leaves)] * (outputs <= 2)
    if classifies and 2 < outputs <= _MOST_OUTPUTS_OF_RANDOMIZED_TREES:
        trees.append(Recipe((outputs,), rate=0.2, leaves=16, split_features=0.7, is_randomized=True))
    waves = 8 if layout.numbers < _MANY_NUMBERS else 4
    return [
        Recipe(widths, 0.05 * classifies),
        Recipe(widths, 0.1 * classifies, waves=waves, ramps=False, passes=27),
        Recipe(widths, 0.1 * classifies, ramps=False),
        Recipe((64, 64, 64), 0.1 * classifies, waves=waves, spread=3, token_rate=2e-3),
        *trees * (layout.plain > 0),
    ]


def batch_size_for(rows: int) -> int:
    return int(np.clip(2 ** round(math.log2(math.sqrt(rows) * 1.5)), 16, 512))


def epochs_for(recipe: Recipe, rows: int, wish: int | None) -> int:
    """For trees, the most rounds of boosting."""
    if recipe.leaves:
        most = min(_MOST_ROUNDS if rows < _MANY_ROWS else _MOST_ROUNDS * 3 // 5, _MOST_TREES // recipe.widths[0])
        most = _MOST_RANDOMIZED_TREES if recipe.is_randomized else most
        return min(most, 5 * wish) if wish else most
    return wish or int(np.clip(recipe.passes * (10_000 / rows) ** (0.35 if rows < 10_000 else 0.5), 3, 200))


def body(recipe: Recipe, layout: FeatureLayout, levels: tuple[int, ...], prefix: str = "") -> dict[str, Any]:
    """The vertices of a member, from "features" up to its last hidden layer, which comes last."""
    source = "features"
    if recipe.leaves:
        forest = Forest(levels, recipe.widths[0]), f"{prefix}dense"
        return {f"{prefix}dense": (fg.Subset(0, layout.plain), source), prefix + FOREST: forest}
    dense = layout.dense if recipe.ramps or not layout.numbers else layout.plain
    vertices: dict[str, Any] = {"dense": (fg.Subset(0, dense), source)}
    parts = ["dense"]
    if recipe.waves and layout.numbers:
        vertices["numbers"] = fg.Subset(0, layout.numbers), source
        vertices["waves"] = Waves(recipe.waves, spread=recipe.spread), "numbers"
        parts.append("waves")
    for number, bag in enumerate(layout.bags):
        vertices[f"bag{number}"] = fg.Subset(bag.start, bag.stop), source
        vertices[f"tokens{number}"] = Tokens(bag.size, recipe.token_width), f"bag{number}"
        parts.append(f"tokens{number}")
    if len(parts) > 1:
        vertices["joined"], parts = (fg.Merge(), *parts), ["joined"]
    for number, width in enumerate(recipe.widths):
        vertices[f"hidden{number}"] = fg.Dense(width, "gelu", dropout=recipe.dropout * bool(number)), *parts
        parts = [f"hidden{number}"]
    return {
        prefix + name: (vertex, *(each if each == source else prefix + each for each in sources))
        for name, (vertex, *sources) in vertices.items()
    }


@dataclass
class Member:
    """One network and its rows.

    Attributes:
        held_out: The rows that choose its best epoch, and that its out-of-fold outputs are for.
        epochs, best_epoch: Of its last training.
        outputs: For those rows, before any activation.
        is_cut_short: Whether the time limit or the user ended its last training.
    """

    recipe: Recipe
    fold: int
    net: fg.ComputationGraph
    training: np.ndarray
    held_out: np.ndarray
    epochs: int = 0
    best_epoch: int = 0
    outputs: np.ndarray | None = None
    is_cut_short: bool = False


def levels_of(net: fg.Network, prefix: str = "") -> tuple[int, ...]:
    """The shape of a member's trees. One that has none yet gets a single split."""
    return getattr(node.vertex, "levels", ()) if (node := net.graph.nodes.get(prefix + FOREST)) else (1,)


def new_network(
    recipe: Recipe, layout: FeatureLayout, head: fg.Output, levels: tuple[int, ...], **options: Any
) -> fg.ComputationGraph:
    vertices = body(recipe, layout, levels)
    vertices[HEAD] = head.with_core(dropout=recipe.dropout), next(reversed(vertices))
    settings: dict[str, Any] = {"updater": fg.Adam(recipe.rate, beta2=0.95), "weight_decay": recipe.decay, "threads": 1}
    return fg.ComputationGraph({"features": (layout.width,)}, vertices, [HEAD], **settings | options)


class Pace(fg.Callback):
    """Ends a member's training when its time is up or the user interrupts, and counts its epochs."""

    def __init__(self, halt: threading.Event, deadline: float, advance: Callable[[float], object]) -> None:
        self.halt, self.deadline, self.advance, self.has_ended_it = halt, deadline, advance, False

    def is_over(self) -> bool:
        self.has_ended_it = self.halt.is_set() or time.monotonic() > self.deadline
        return self.has_ended_it

    def on_progress(self, net: fg.Network, history: fg.History) -> None:
        if self.is_over():
            history.stop()

    def on_epoch_end(self, net: fg.Network, history: fg.History) -> None:
        self.advance(1 / (history.expected_epochs or 1))


class BestWeights(fg.Callback):
    """Early stopping. For classes it judges a moving average of the weights; for numbers, that lags and fits worse."""

    def __init__(self, held_out: fg.Batch, epochs: int, patience: int) -> None:
        self.held_out, self.patience, self.interval = held_out, patience or epochs, max(epochs // _CHECKS, 1)
        self.memory = max(epochs // self.interval / 5, 1) if held_out.y.ndim == 1 else 1
        self.loss, self.epoch, self.checks, self.checked_at = math.inf, 0, 0, -1
        self.average = self.params = np.empty(0)

    def on_epoch_end(self, net: fg.Network, history: fg.History) -> None:
        if net.epoch % self.interval == 0:
            self.check(net)
            if net.epoch - self.epoch >= self.patience:
                history.stop()

    def check(self, net: fg.Network) -> None:
        if net.iteration == self.checked_at:
            return
        latest, self.checks, self.checked_at = net.to_numpy(net.params).copy(), self.checks + 1, net.iteration
        rate = max(1 / self.memory, 2 / (self.checks + 1))
        net.params = self.average = latest if rate == 1 else self.average + np.float32(rate) * (latest - self.average)
        if (loss := stopping_loss(net, self.held_out)) < self.loss or not self.params.size:
            self.loss, self.epoch, self.params = loss, net.epoch, self.average
        net.params = latest


def outputs_of(net: fg.Network, x: np.ndarray) -> np.ndarray:
    """Before the activation, which only a logarithmic target has."""
    outputs, head = padded(net.predict, x, _MICRO_BATCH), net.graph.nodes[HEAD].vertex
    return np.log(outputs) if isinstance(head, fg.Output) and isinstance(head.activation, Bounded) else outputs


def train(member: Member, net: fg.Network, data: fg.Batch, plan: tuple[int, int, int], pace: Pace) -> None:
    """One cycle of cosine decay. A member that has been trained before stays as it was unless it gets better.

    Args:
        net: A network like the member's to work in. On a small table, planning one's programs takes half of the time.
        plan: The epochs, the batch size and the patience.
    """
    (epochs, batch_size, patience), recipe, is_trained = plan, member.recipe, member.net.iteration > 0
    batch_size = min(batch_size, len(member.training))
    batches = -(-len(member.training) // batch_size)
    rows = np.resize(np.random.default_rng(member.net.seed).permutation(member.training), batches * batch_size)
    own, held_out = take(data, rows), take(data, member.held_out)
    net.params, net.seed, net.iteration, net.epoch, net.position = member.net.params, member.net.seed, 0, 0, (0, 0)
    net.updater.reset()
    for name, node in net.graph.nodes.items():
        if node.params:
            rate = (recipe.token_rate if isinstance(node.vertex, Tokens) else recipe.rate) * (0.3 if is_trained else 1)
            steps = epochs * batches
            net.set_learning_rate(fg.CosineSchedule(rate, steps, warmup=steps // 20, warmup_value=rate / 10), name)
    validates, best = len(held_out.x) > 0, BestWeights(held_out, epochs, patience)
    before = stopping_loss(net, held_out) if is_trained and validates else math.inf
    net.fit(own, epochs=epochs, batch_size=batch_size, callbacks=[pace, *[best] * validates])
    if validates:
        best.check(net)
        net.params = member.net.params if before < best.loss else best.params
    member.epochs, member.best_epoch = net.epoch, best.epoch or net.epoch
    member.net.params, member.net.iteration = net.params, member.net.iteration + net.iteration
    member.outputs = outputs_of(net, held_out.x)


def grow(
    member: Member, layout: FeatureLayout, target: TargetTransform, data: fg.Batch, rounds: int, pace: Pace
) -> None:
    """Boost new trees. They take the place of any earlier ones if they are better."""
    recipe, old, plain = member.recipe, member.net, data._replace(x=data.x[:, : layout.plain])
    settings = {"learning_rate": recipe.rate, "max_leaf_nodes": recipe.leaves, "random_state": old.seed % 2**32}
    settings["max_features"] = recipe.split_features
    settings["min_samples_leaf"] = int(np.clip(len(member.training) // 100, 2, 5))
    booster = boost_extra_trees if recipe.is_randomized else boost
    trees = booster(take(plain, member.training), take(plain, member.held_out), target, settings, rounds, pace)
    options = {key: old.options[key] for key in ("threads", "device", "precision", "seed")}
    net, held_out = (
        new_network(recipe, layout, target.member_head(), trees.levels, **options),
        take(data, member.held_out),
    )
    table: Any = net.param_table
    for key, values in trees.params.items():
        table[f"{FOREST}_{key}"] = values
    table[f"{HEAD}_W"], table[f"{HEAD}_b"], net.iteration = np.eye(len(trees.bias)), trees.bias, old.iteration + 1
    if not (old.iteration and len(held_out.x) and stopping_loss(old, held_out) < stopping_loss(net, held_out)):
        member.net = net
    member.epochs = member.best_epoch = max(trees.rounds, 1)
    member.outputs = outputs_of(member.net, held_out.x)


def stopping_loss(net: fg.Network, held_out: fg.Batch) -> float:
    """For classes, at the best of a few temperatures, since the blend will calibrate what is merely too confident."""
    if held_out.y.ndim > 1:
        count = len(held_out.x)
        rows = np.arange(count + -count % _MICRO_BATCH)  # the rows that fill up weigh nothing
        x, y, *_, given = take(held_out, rows % count)
        weights = ((rows < count) * (1 if given is None else given)).astype(np.float32)
        return net.score(x, y, sample_weight=weights) - net.engine.penalty()
    logits = np.ascontiguousarray(outputs_of(net, held_out.x).T)
    scaled = _TEMPERATURES[:, None, None] * (logits - logits.max(0))
    losses = np.log(np.exp(scaled).sum(1)) - scaled[:, held_out.y, np.arange(len(held_out.y))]
    return float((losses if held_out.sample_weight is None else losses * held_out.sample_weight).mean(1).min())
