"""Trains an ensemble: every recipe on the first fold, and those that prove useful there on the others."""

import math
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import asdict
from typing import Any

import msgspec
import numpy as np

import flatgrad as fg
from flatgrad.auto.options import TableModelOptions, TrainingOptions
from flatgrad.backends.cpu.cores import default_threads
from flatgrad.layers.tabular import RAMP_KEYS
from flatgrad.tables.ensemble import members, merging
from flatgrad.tables.ensemble.features import choose_features, rarities
from flatgrad.tables.ensemble.members import HEAD, Member, Pace, Recipe
from flatgrad.tables.ensemble.rows import NEVER, TableRows
from flatgrad.tables.ensemble.targets import TargetTransform
from flatgrad.tables.reading.encoder import TableEncoder

_LEAST_SHARE, _LEAST_SHARE_IN_RACE, _ROWS_TO_RACE = 0.02, 0.15, 500
_SHARE_OF_TIME = 0.85


class Training:
    """One run. After Ctrl-C, `network` still gives what has been learned.

    Args:
        resumed: A model whose members are to go on.
    """

    def __init__(
        self,
        encoder: TableEncoder,
        rows: TableRows,
        classes: int,
        options: TableModelOptions,
        plan: TrainingOptions,
        placement: dict[str, Any],
        resumed: fg.Network | None = None,
    ) -> None:
        self.rows, self.options, self.plan, self.placement = rows, options, plan, placement
        self.seed, own, old = placement["seed"], ~rows.is_outside, resumed and merging.EnsembleRecord.of(resumed)
        if resumed and old:
            ramps = {key: resumed.to_numpy(resumed.param_table[f"features_{key}"]) for key in RAMP_KEYS}
            self.layout, self.target = old.layout, old.target
        else:
            self.layout, ramps = choose_features(encoder, rows.x[own] if rows.is_outside.any() else rows.x)
            self.target = TargetTransform.of(
                rows.y[own], None if rows.weights is None else rows.weights[own], classes, options.loss
            )
        self.front = merging.front_network(rows.x.shape[1], ramps, **placement)
        self.data = fg.Batch(self.front.predict(rows.x), self.target.labels(rows.y), sample_weight=rows.weights)
        self.size = int(own.sum())
        self.folds = sorted(set(rows.folds.tolist()) - {NEVER}) or [NEVER - 1]
        recipes = members.portfolio(self.layout, classes)
        wanted = (
            [(part.recipe, part.fold) for part in old.parts] if old else [(r, f) for f in self.folds for r in recipes]
        )
        self._rarities = [rarities(self.data.x[own], bag)[:, None] for bag in self.layout.bags]
        self.members = [self._member(number, *pair) for number, pair in enumerate(wanted)]
        self._may_race, self._halt, self._done = old is None, threading.Event(), 0.0
        self._idle: dict[Recipe, list[fg.Network]] = {}
        if resumed and old:
            merging.take_back(resumed, old, self.members)

    def _member(self, number: int, recipe: Recipe, fold: int) -> Member:
        options = self.placement | {"threads": 1, "seed": (self.seed * 64 + number) % 2**63}
        net = members.new_network(recipe, self.layout, self.target.member_head(), **options)
        table: Any = net.param_table
        table[f"{HEAD}_W"], table[f"{HEAD}_b"] = net.to_numpy(table[f"{HEAD}_W"]) / 4, self.target.start
        for index, rarity in enumerate(self._rarities):
            table[f"tokens{index}_rarity"] = rarity
        is_held = self.rows.folds == (fold if fold in self.folds else self.folds[0])
        return Member(recipe, fold, net, np.flatnonzero(~is_held & ~self.rows.is_outside), np.flatnonzero(is_held))

    def run(self, advance: Callable[[float], object], started: float) -> None:
        """`advance` is told the share of the work that is done."""
        limit = self.options.time_limit
        self._advance, self._deadline = advance, math.inf if limit is None else started + limit * _SHARE_OF_TIME
        first = [member for member in self.members if member.fold == self.members[0].fold]
        self._train(first)
        if self._may_race and len(first[0].held_out) >= _ROWS_TO_RACE and not self._is_late():
            shares = self._shares(first)
            useful = {
                recipe for recipe, share in shares.items() if share >= _LEAST_SHARE_IN_RACE * sum(shares.values())
            }
            self.members = [member for member in self.members if member.recipe in useful]
        for fold in dict.fromkeys(member.fold for member in self.members) if limit else [None]:
            self._train([m for m in self.members if m.fold != first[0].fold and fold in (None, m.fold)])

    def refit(self) -> None:
        """Train every member anew on all rows, for as many epochs as proved best."""
        trained = self.trained
        fresh = [self._member(number, member.recipe, member.fold) for number, member in enumerate(trained)]
        for member in fresh:
            member.training, member.held_out = np.flatnonzero(~self.rows.is_outside), member.held_out[:0]
        self._train(fresh, [math.ceil(1.2 * member.best_epoch) for member in trained])
        for member, successor in zip(trained, fresh, strict=True):
            member.net = successor.net if successor.epochs else member.net

    def _is_late(self) -> bool:
        return time.monotonic() > self._deadline

    def _train(self, group: Sequence[Member], lengths: Sequence[int] = ()) -> None:
        def advance(share: float) -> None:
            self._done += share
            self._advance(min(self._done / len(self.members), 1))

        def train(member: Member, length: int) -> None:
            if self._halt.is_set() or (self._is_late() and member is not self.members[0]):
                return
            batch_size = self.plan.batch_size or members.batch_size_for(self.size)
            patience = max(length // 4, 3) if self.plan.patience is None else self.plan.patience
            idle = self._idle.setdefault(member.recipe, [])
            try:
                net = idle.pop()
            except IndexError:
                net = member.net.copy()
            pace = Pace(self._halt, self._deadline, advance)
            members.train(member, net, self.data, (length, batch_size, patience), pace)
            idle.append(net)
            advance(1 - member.epochs / max(length, 1))

        lengths = lengths or [self.plan.epochs or members.epochs_for(member.recipe, self.size) for member in group]
        threads = self.placement["threads"] or default_threads() if self.placement["device"] == "cpu" else 1
        with ThreadPoolExecutor(threads) as pool:
            try:
                for future in [pool.submit(train, *pair) for pair in zip(group, lengths, strict=True)]:
                    while wait([future], 0.1).not_done:  # without a timeout, Windows would hold Ctrl-C back
                        pass
                    future.result()
            except BaseException:
                self._halt.set()
                raise

    # Results

    @property
    def trained(self) -> list[Member]:
        return [member for member in self.members if member.net.iteration] or self.members[:1]

    def _out_of_fold(self, group: Sequence[Member]) -> tuple[np.ndarray, dict[Recipe, np.ndarray]]:
        """The rows that every recipe has held out, and each recipe's outputs for them."""
        outputs: dict[Recipe, np.ndarray] = {}
        for member in group:
            own = outputs.setdefault(member.recipe, np.full((len(self.data.x), len(self.target.start)), np.nan))
            if member.outputs is None:
                member.outputs = members.outputs_of(member.net, self.data.x[member.held_out])
            own[member.held_out] = member.outputs
        rows = np.flatnonzero(~np.isnan(sum(outputs.values())).any(1))
        return rows, {recipe: own[rows] for recipe, own in outputs.items()}

    def _shares(self, group: Sequence[Member]) -> dict[Recipe, float]:
        rows, outputs = self._out_of_fold(group)
        if not len(rows):
            return dict.fromkeys(outputs, 1 / len(outputs))
        held_out = fg.Batch(*(None if part is None else part[rows] for part in self.data))
        return dict(zip(outputs, merging.blend(list(outputs.values()), held_out, self.target), strict=True))

    def judged(self) -> tuple[dict[Recipe, float], np.ndarray, np.ndarray]:
        """Each useful recipe's share, and the rows and answers of their blend out of fold."""
        shares = self._shares(self.trained)
        kept = {recipe: share for recipe, share in shares.items() if share >= _LEAST_SHARE * sum(shares.values())}
        kept = {recipe: share * sum(shares.values()) / sum(kept.values()) for recipe, share in kept.items()}
        rows, outputs = self._out_of_fold([member for member in self.trained if member.recipe in kept])
        return kept, rows, self.target.answers(np.sum([kept[recipe] * own for recipe, own in outputs.items()], 0))

    def network(self, shares: dict[Recipe, float], group: Sequence[Member] | None = None) -> fg.ComputationGraph:
        """Of some members, or of all. One that is not trained yet gets next to no share, and is kept for later."""
        waiting = [m for m in self.members if not m.net.iteration] if group is None and self._halt.is_set() else []
        active = [member for member in group or self.trained if member.recipe in shares]
        waiting = [member for member in waiting if all(member is not other for other in active)]
        counts = [sum(other.recipe == member.recipe for other in active) for member in active]
        own = [shares[m.recipe] / count for m, count in zip(active, counts, strict=True)] + [2.0**-40] * len(waiting)
        net = merging.assemble(self.front, active + waiting, own, self.layout, self.target)
        parts = merging.parts_of(active + waiting, own)
        description = merging.EnsembleRecord(self.layout, self.target, parts, self.seed, asdict(self.options))
        net.metadata[merging.KEY] = msgspec.json.decode(msgspec.json.encode(description))
        net.iteration, net.epoch = sum(m.net.iteration for m in active), max(m.epochs for m in active)
        return net
