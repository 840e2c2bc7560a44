"""The small networks of an ensemble: their settings, their layers, and the training of one."""

import math
import threading
import time
from dataclasses import dataclass
from typing import Any

import msgspec
import numpy as np

import flatgrad as fg
from flatgrad.layers.tabular import Tokens, Waves
from flatgrad.tables.ensemble.features import FeatureLayout

HEAD = "out"


class Recipe(msgspec.Struct, frozen=True):
    """The settings of some members.

    Attributes:
        waves, spread: The periodic features for each number, and the deviation of their first frequencies.
        passes: The epochs for a table of 10,000 rows. Larger tables get fewer.
    """

    widths: tuple[int, ...]
    dropout: float = 0.0
    rate: float = 1e-2
    decay: float = 0.02
    waves: int = 0
    ramps: bool = True
    spread: float = 1
    passes: float = 40
    token_width: int = 8
    token_rate: float = 1e-2


def portfolio(layout: FeatureLayout, classes: int) -> list[Recipe]:
    """Chosen on public tables, where each was the best on some. Dropout blurs the exact relations of a regression."""
    classifies = classes > 0
    widths = (128, 128) if classes > 2 else (96, 64)  # narrower is faster, but loses on many classes
    if layout.width - layout.dense > 4 * layout.dense:  # text is learned, and then overfitted, in a few epochs
        return [Recipe(widths, 0.2, rate=5e-3, passes=6, token_width=16, token_rate=5e-3, waves=4)]
    return [
        Recipe(widths, 0.05 * classifies),
        Recipe(widths, 0.1 * classifies, waves=8, ramps=False, passes=30),
        Recipe(widths, 0.1 * classifies, ramps=False),
        Recipe((64, 64, 64), 0.1 * classifies, waves=8, spread=3, token_rate=2e-3),
    ]


def batch_size_for(rows: int) -> int:
    return int(np.clip(2 ** round(math.log2(math.sqrt(rows) * 1.5)), 16, 512))


def epochs_for(recipe: Recipe, rows: int) -> int:
    return int(np.clip(recipe.passes * (10_000 / rows) ** (0.35 if rows < 10_000 else 0.5), 3, 200))


def body(recipe: Recipe, layout: FeatureLayout, source: str, prefix: str = "") -> dict[str, Any]:
    """The vertices of a member up to its last hidden layer, which comes last."""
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
    """

    recipe: Recipe
    fold: int
    net: fg.ComputationGraph
    training: np.ndarray
    held_out: np.ndarray
    epochs: int = 0
    best_epoch: int = 0
    outputs: np.ndarray | None = None


def new_network(recipe: Recipe, layout: FeatureLayout, head: fg.Output, **options: Any) -> fg.ComputationGraph:
    vertices = body(recipe, layout, "features")
    vertices[HEAD] = head.with_core(dropout=recipe.dropout), next(reversed(vertices))
    settings: dict[str, Any] = {"updater": fg.Adam(recipe.rate, beta2=0.95), "weight_decay": recipe.decay, "threads": 1}
    return fg.ComputationGraph({"features": (layout.width,)}, vertices, [HEAD], **settings | options)


class Pace(fg.Callback):
    """Ends a member's training when its time is up or the user interrupts, and counts its epochs."""

    def __init__(self, halt: threading.Event, deadline: float, advance: Any) -> None:
        self.halt, self.deadline, self.advance = halt, deadline, advance

    def on_progress(self, net: fg.Network, history: fg.History) -> None:
        if self.halt.is_set() or time.monotonic() > self.deadline:
            history.stop()

    def on_epoch_end(self, net: fg.Network, history: fg.History) -> None:
        self.advance(1 / (history.expected_epochs or 1))


def outputs_of(net: fg.Network, x: np.ndarray) -> np.ndarray:
    weights, bias = (net.to_numpy(net.param_table[f"{HEAD}_{key}"]) for key in "Wb")
    return net.activations(x, net.graph.nodes[HEAD].inputs[0]) @ weights + bias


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
    own, held_out = (fg.Batch(*(None if part is None else part[i] for part in data)) for i in (rows, member.held_out))
    net.params, net.seed, net.iteration, net.epoch, net.position = member.net.params, member.net.seed, 0, 0, (0, 0)
    net.updater.reset()
    for name, node in net.graph.nodes.items():
        if node.params:
            rate = (recipe.token_rate if isinstance(node.vertex, Tokens) else recipe.rate) * (0.3 if is_trained else 1)
            steps = epochs * batches
            net.set_learning_rate(fg.CosineSchedule(rate, steps, warmup=steps // 20, warmup_value=rate / 10), name)
    validates, stopping = len(held_out.x) > 0, fg.EarlyStopping(patience or epochs + 1)
    before = stopping_loss(net, held_out) if is_trained and validates else math.inf
    watching: dict[str, Any] = {"validation_data": held_out if validates else None}
    net.fit(own, epochs=epochs, batch_size=batch_size, callbacks=[pace, *[stopping] * validates], **watching)
    member.epochs, member.best_epoch = net.epoch, stopping.best_epoch or net.epoch
    if before < math.inf and before < stopping_loss(net, held_out):
        net.params = member.net.params
    member.net.params, member.net.iteration = net.params, member.net.iteration + net.iteration
    member.outputs = outputs_of(net, held_out.x)


def stopping_loss(net: fg.Network, held_out: fg.Batch) -> float:
    return net.score(held_out) - net.engine.penalty()
