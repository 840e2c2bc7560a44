"""Trains an ensemble: every recipe on the first folds, and those that prove useful there on the others."""

import math
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import asdict
from itertools import product
from typing import Any

import numpy as np

import flatgrad as fg
from flatgrad.auto.findings import padded
from flatgrad.auto.folds import NEVER
from flatgrad.auto.options import TableModelOptions, TrainingOptions
from flatgrad.backends.cpu.cores import default_threads
from flatgrad.data.notices import notify
from flatgrad.data.rows import take
from flatgrad.tables.answers.explanations import feature_spans
from flatgrad.tables.ensemble import members, merging
from flatgrad.tables.ensemble.boosting import can_read_trees
from flatgrad.tables.ensemble.features import Feature, choose_features, rarities, widened
from flatgrad.tables.ensemble.members import HEAD, Member, Pace, Recipe
from flatgrad.tables.ensemble.rows import TableRows
from flatgrad.tables.ensemble.targets import TargetTransform
from flatgrad.tables.ensemble.trends import Trend, drift_of
from flatgrad.tables.reading.dates import DAYS_PER_YEAR
from flatgrad.tables.reading.encoder import TableEncoder

_LEAST_SHARE, _LEAST_SHARE_IN_RACE, _ROWS_TO_RACE, _ROWS_TO_BE_SURE = 0.02, 0.14, 300, 1500
_SEEDS = 3
_FOLDS_BY_ROWS = {10_000: 3, 4000: 4}
"""The most folds to train from so many rows on. Members of a large table differ less, so more of them add little."""


def _is_unavailable(member: Member) -> bool:
    return bool(member.recipe.leaves) and not member.recipe.is_randomized and not can_read_trees()


class Training:
    """One run. After Ctrl-C, `network` still gives what has been learned.

    Args:
        resumed: A model whose members are to go on.
        recipes: In place of the portfolio.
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
        recipes: Sequence[Recipe] = (),
    ) -> None:
        self.rows, self.options, self.plan, self.placement = rows, options, plan, placement
        self.seed, own, old = placement["seed"], ~rows.is_outside, resumed and merging.ENSEMBLE.of(resumed)
        fitted = rows.take(own) if rows.is_outside.any() else rows
        if resumed and old:
            self.layout, features = widened(old.layout, merging.features_of(resumed), fitted.x)
            self.target = old.target.covering(fitted.y)
        else:
            self.layout, features = choose_features(encoder, fitted.x)
            self.target = self._target(encoder, fitted, classes, features)
        self.front = merging.front_network(rows.x.shape[1], features, **placement)
        self.data = fg.Batch(
            padded(self.front.predict, rows.x), self.target.labels(rows.x, rows.y), sample_weight=rows.weights
        )
        self.size = int(own.sum())
        self.folds = sorted(set(rows.folds.tolist()) - {NEVER}) or [NEVER - 1]
        self._rarities = [rarities(self.data.x[own], bag)[:, None] for bag in self.layout.bags]
        self._may_race, self._halt, self._done = not (old or recipes), threading.Event(), 0.0
        self._idle: dict[Recipe, list[fg.Network]] = {}
        if resumed and old:
            places = enumerate(old.parts)
            self.members = [self._member(n, p.recipe, p.fold, members.levels_of(resumed, f"{n}.")) for n, p in places]
            merging.take_back(resumed, old, self.members)
        else:
            folds = self.folds[: next((most for least, most in _FOLDS_BY_ROWS.items() if self.size >= least), None)]
            # Separate validation data is a single fold, so other seeds give the variety that more folds would.
            folds = folds * _SEEDS if rows.is_outside.any() else folds
            pairs = product(
                folds,
                recipes or members.portfolio(self.layout, self.target, self.size),
            )
            self.members = [self._member(number, recipe, fold) for number, (fold, recipe) in enumerate(pairs)]

    def _target(self, encoder: TableEncoder, rows: TableRows, classes: int, features: list[Feature]) -> TargetTransform:
        target = TargetTransform.of(rows.y, rows.weights, classes, self.options.loss)
        time = next((span for span in self.layout.spans if rows.later and span.source == rows.later.source), None)
        if not (time and time.low < time.high and target.is_linear):
            return target
        own = next(place for place in feature_spans(encoder).values() if place.start == time.source)
        others = [each.source for each in features[: self.layout.plain] if not own.start <= each.source < own.stop]
        has_seasons = time.is_time and time.high - time.low > DAYS_PER_YEAR
        return target.with_drift(
            drift_of(rows.x, rows.y, time.source, others, has_seasons), rows.x, rows.y, rows.weights
        )

    def _member(self, number: int, recipe: Recipe, fold: int, levels: tuple[int, ...] = (1,)) -> Member:
        options = self.placement | {"threads": 1, "seed": (self.seed * 64 + number) % 2**63}
        net = members.new_network(recipe, self.layout, self.target.member_head(), levels, **options)
        table: Any = net.param_table
        table[f"{HEAD}_W"], table[f"{HEAD}_b"] = net.to_numpy(table[f"{HEAD}_W"]) / 4, self.target.start
        for index, rarity in enumerate(() if recipe.leaves else self._rarities):
            table[f"tokens{index}_rarity"] = rarity
        is_held = self.rows.folds == (fold if fold in self.folds else self.folds[0])
        return Member(recipe, fold, net, np.flatnonzero(~is_held & ~self.rows.is_outside), np.flatnonzero(is_held))

    def run(self, advance: Callable[[float], object], deadline: float) -> None:
        """`advance` is told the share of the work that is done. The `deadline` is by `time.monotonic`."""
        self._advance, self._deadline, done = advance, deadline, 0
        if any(map(_is_unavailable, self.members)):
            notify(
                "The trees of this version of scikit-learn cannot be read, so the model gets no new ones and may be "
                "less accurate. Upgrade flatgrad, or install an earlier scikit-learn."
            )
            self.members = [member for member in self.members if member.net.iteration or not _is_unavailable(member)]
        while done < len(self.members):
            # One member of each recipe at a time, for as long as some may be dropped or the time may run out.
            turn = len({member.recipe for member in self.members}) if self._may_race or deadline < math.inf else None
            self._train(group := self.members[done:][:turn])
            done += len(group)
            rows = len(self._out_of_fold(self.trained)[0]) if self._may_race and not self._is_late() else 0
            if rows >= _ROWS_TO_RACE:
                self._may_race, shares = False, self._shares(self.trained)
                least = _LEAST_SHARE_IN_RACE * min(rows / _ROWS_TO_BE_SURE, 1) * sum(shares.values())
                self.members = [member for member in self.members if shares.get(member.recipe, 0) >= least]
                done = len(self.trained)

    @property
    def was_too_short(self) -> bool:
        """Whether the time ran out before any member had finished."""
        return all(member.is_cut_short for member in self.trained)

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
            if self._halt.is_set() or (self._is_late() and member is not self.members[0]) or _is_unavailable(member):
                return
            pace = Pace(self._halt, self._deadline, advance)
            if member.recipe.leaves:
                members.grow(member, self.layout, self.target, self.data, length, pace)
                advance(1)
            else:
                batch_size = self.plan.batch_size or members.batch_size_for(self.size)
                patience = max(length // 4, 3) if self.plan.patience is None else self.plan.patience
                idle = self._idle.setdefault(member.recipe, [])
                try:
                    net = idle.pop()
                except IndexError:
                    net = member.net.copy()
                members.train(member, net, self.data, (length, batch_size, patience), pace)
                idle.append(net)
                advance(1 - member.epochs / max(length, 1))
            member.is_cut_short = pace.has_ended_it

        lengths = lengths or [members.epochs_for(member.recipe, self.size, self.plan.epochs) for member in group]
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
        sums: dict[Recipe, np.ndarray] = {}
        for member in group:
            own = sums.setdefault(member.recipe, np.zeros((len(self.data.x), len(self.target.start) + 1)))
            if member.outputs is None:
                member.outputs = members.outputs_of(member.net, self.data.x[member.held_out])
            own[member.held_out] += np.column_stack([member.outputs, np.ones(len(member.outputs))])
        rows = np.flatnonzero(np.all([own[:, -1] for own in sums.values()], 0))
        return rows, {recipe: own[rows, :-1] / own[rows, -1:] for recipe, own in sums.items()}

    def _shares(self, group: Sequence[Member]) -> dict[Recipe, float]:
        rows, outputs = self._out_of_fold(group)
        if not len(rows):
            return dict.fromkeys(outputs, 1 / len(outputs))
        return dict(
            zip(outputs, merging.blend(list(outputs.values()), take(self.data, rows), self.target), strict=True)
        )

    def judged(self) -> tuple[dict[Recipe, float], np.ndarray, np.ndarray]:
        """Each useful recipe's share, and the rows and answers of their blend out of fold."""
        shares = self._shares(self.trained)
        kept = {recipe: share for recipe, share in shares.items() if share >= _LEAST_SHARE * sum(shares.values())}
        kept = {recipe: share * sum(shares.values()) / sum(kept.values()) for recipe, share in kept.items()}
        rows, outputs = self._out_of_fold([member for member in self.trained if member.recipe in kept])
        blended = np.sum([kept[recipe] * own for recipe, own in outputs.items()], 0)
        return kept, rows, self.target.answers(self.rows.x[rows], blended)

    def network(
        self, shares: dict[Recipe, float], group: Sequence[Member] | None = None, trends: Sequence[Trend] = ()
    ) -> fg.ComputationGraph:
        """Of some members, or of all. One that is not trained yet gets next to no share, and is kept for later."""
        waiting = [m for m in self.members if not m.net.iteration] if group is None and self._halt.is_set() else []
        active = [member for member in group or self.trained if member.recipe in shares]
        waiting = [member for member in waiting if all(member is not other for other in active)]
        counts = [sum(other.recipe == member.recipe for other in active) for member in active]
        own = [shares[m.recipe] / count for m, count in zip(active, counts, strict=True)] + [2.0**-40] * len(waiting)
        net = merging.assemble(self.front, active + waiting, own, self.layout, self.target.continued(trends))
        parts = merging.parts_of(active + waiting, own)
        merging.ENSEMBLE.put(
            net, merging.EnsembleRecord(self.layout, self.target, parts, self.seed, asdict(self.options))
        )
        net.iteration, net.epoch = sum(m.net.iteration for m in active), max(m.epochs for m in self.descended)
        return net

    @property
    def descended(self) -> list[Member]:
        """Those that have epochs, and not rounds of boosting, if there are any."""
        return [member for member in self.trained if not member.recipe.leaves] or self.trained
