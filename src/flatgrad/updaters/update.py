"""The update: batch division, gradient normalization, regularization, the rule and the step, in one pass."""

import operator
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, reduce
from itertools import groupby
from typing import NamedTuple

from flatgrad.core.clipping import clip_factor, global_norm
from flatgrad.core.expr import Expr, Operand, clip, is_finite, sign, sqrt, where
from flatgrad.core.ops import Ops
from flatgrad.core.params import Param
from flatgrad.core.program import Statement
from flatgrad.core.step_values import StepValues
from flatgrad.core.tensor import Tensor
from flatgrad.errors import ConfigurationError
from flatgrad.updaters.ages import Ages
from flatgrad.updaters.blocks import Block
from flatgrad.updaters.settings import ParamGroup, Regularization
from flatgrad.updaters.sparse_update import SparseRows


def is_supervised(param: Param) -> bool:
    """Whether ordinary training changes the parameter."""
    return not (param.spec.frozen or param.spec.pretrain_only)


class _Scale(NamedTuple):
    """The factors on the summed gradient and, if they are normalized with it, on the penalties'."""

    gradient: Tensor | None
    penalties: Tensor | None = None


class _Treatment(NamedTuple):
    """All that decides how an element is updated. Neighbours with equal treatments share a pass."""

    block_number: int
    cohort: int | None
    scale: _Scale
    limit: float | None
    regularization: Regularization
    table: str | None
    normed: str | None
    """The parameter's key, if its rule takes norms of it."""


@dataclass(frozen=True)
class Update:
    """Records updates of the flat vectors `params`, `gradients` and `state`. `rates` has one for each block."""

    ops: Ops
    values: StepValues
    groups: Sequence[ParamGroup]
    blocks: Sequence[Block]
    params: Tensor
    gradients: Tensor
    state: Tensor
    rates: Tensor
    ages: Ages

    def apply(
        self,
        per_example: Tensor | None,
        fault: Tensor,
        *,
        chosen: Callable[[Param], bool] = is_supervised,
        penalty: Tensor | None = None,
        steps: Tensor | None = None,
        sparse_rows: Mapping[str, SparseRows] = {},
    ) -> None:
        """Update the chosen parameters and their state.

        Args:
            per_example: The factor that turns the summed gradient into a mean, or None to leave it a sum.
            fault: Set to 1 if an element would not be finite. That element and its state keep their old values.
            penalty: Gains the regularization score of the chosen parameters as they were before the update.
            steps: If given, receives the steps, and the parameters stay as they are.
            sparse_rows: By key, the tables of which only some rows are to be updated.
        """
        for treatment, run in groupby(list(self._treatments(per_example, chosen, sparse_rows)), operator.itemgetter(0)):
            members = [param for _, param in run]
            if treatment is None:
                continue
            key, place = members[0].key, slice(members[0].start, members[-1].stop)
            slots = self.blocks[treatment.block_number].slot_ranges(place.start, place.stop).values()
            vectors = [self.gradients[place], self.params[place], *(self.state[slot] for slot in slots)]
            if treatment.table is None:
                self._update_run(treatment, key, vectors, fault, penalty, None if steps is None else steps[place])
                continue
            if penalty is not None and (term := self._penalty(treatment.regularization, vectors[1])) is not None:
                self.ops.add_to(penalty, term)
            rows = [sparse_rows[treatment.table].read(self.ops, vector) for vector in vectors]
            self._update_run(treatment, key, rows, fault, None, None)
            for vector, updated in zip(vectors[1:], rows[1:], strict=True):
                sparse_rows[treatment.table].write(self.ops, vector, updated)
        if steps is None:
            self.constrain(chosen)

    def add_penalty(self, total: Tensor, chosen: Callable[[Param], bool] = is_supervised) -> None:
        """Add the regularization score of the chosen parameters to `total`."""
        for group in self.groups:
            for param in filter(chosen, group.params):
                term = self._penalty(
                    group.settings.regularization_for(param.spec), self.params[param.start : param.stop]
                )
                if term is not None:
                    self.ops.add_to(total, term)

    def _penalty(self, regularization: Regularization, theta: Tensor) -> Expr | None:
        l1, l2, decay = *regularization[:2], 0 if regularization.as_in_keras else regularization.weight_decay
        terms = [self.values.scheduled(l1) * abs(theta)] if l1 else []
        terms += [self.values.scheduled(coefficient) / 2 * theta * theta for coefficient in (l2, decay) if coefficient]
        return reduce(operator.add, terms) if terms else None

    def _treatments(
        self, per_example: Tensor | None, chosen: Callable[[Param], bool], tables: Container[str]
    ) -> Iterator[tuple[_Treatment | None, Param]]:
        block_of = {param.key: number for number, block in enumerate(self.blocks) for param in block.params}
        takes_norms = [block.updater.asks_for("norm") for block in self.blocks]
        jointly = [group for group in self.groups if group.settings.gradient_normalization == "clip_global_norm"]
        pooled = [p for group in jointly for p in group.params if chosen(p) and not p.spec.self_updating]
        plain = {p.key: _Scale(per_example if p.spec.averaged else None) for g in self.groups for p in g.params}
        regularizations = {p.key: g.settings.regularization_for(p.spec) for g in self.groups for p in g.params}
        clipped = cache(lambda threshold: self._normalized(pooled, plain, regularizations, threshold))
        for group in self.groups:
            mode, threshold = (
                group.settings.gradient_normalization or "",
                group.settings.gradient_normalization_threshold,
            )
            threshold = 1.0 if threshold is None else threshold
            active = list(filter(chosen, group.params))
            scales, as_in_keras = {param.key: plain[param.key] for param in active}, bool(group.settings.keras_updates)
            active = [param for param in active if not (as_in_keras and param.spec.self_updating)]
            if "_l2_" in mode and active:
                for unit in [active] if mode.endswith("layer") else _variables(active, as_in_keras):
                    scales |= self._normalized(unit, plain, regularizations, threshold if "clip" in mode else None)
            if mode == "clip_global_norm":
                scales |= {p.key: clipped(threshold)[p.key] for p in active if not p.spec.self_updating}
            for param in group.params:
                limit = threshold if mode == "clip_element_wise_absolute_value" and param in active else None
                regularization = regularizations[param.key]
                is_active, table = param.key in scales, param.key if param.key in tables else None
                cohort, number = self.ages.cohorts.get(param.key), block_of[param.key]
                normed = param.key if takes_norms[number] else None
                if normed and table:
                    raise ConfigurationError(
                        f"{type(self.blocks[number].updater).__name__} takes norms of the whole of {table!r}, so it "
                        "cannot leave unused rows alone. Give that layer another updater, or drop lazy_updates."
                    )
                yield (
                    _Treatment(number, cohort, scales[param.key], limit, regularization, table, normed)
                    if is_active
                    else None,
                    param,
                )

    def _normalized(
        self,
        unit: Sequence[Param],
        scales: Mapping[str, _Scale],
        regularizations: Mapping[str, Regularization],
        threshold: float | None,
    ) -> dict[str, _Scale]:
        """The scales that also bring the unit's norm down to `threshold`, or without one, to 1."""
        grads = []
        for param in unit:
            place, regularization = slice(param.start, param.stop), regularizations[param.key]
            grad = _scaled(self.gradients[place], scales[param.key].gradient)
            grads.append(
                self._penalized(grad, regularization, self.params[place]) if regularization.as_in_keras else grad
            )
        norm = global_norm(self.ops, grads)
        factor = where(norm > 0, 1 / norm, 1) if threshold is None else clip_factor(norm, threshold)
        # An overflowing norm would silently turn the whole gradient into 0; a NaN makes the update report it.
        factor = where(is_finite(norm), factor, float("nan"))
        times = cache(lambda scale: self.ops.compute(_scaled(factor, scale)))
        return {
            p.key: _Scale(times(scales[p.key].gradient), times(None) if regularizations[p.key].as_in_keras else None)
            for p in unit
        }

    def _penalized(
        self, grad: Expr, regularization: Regularization, theta: Tensor, scale: Tensor | None = None
    ) -> Expr:
        if regularization.l1:
            grad = grad + _scaled(self.values.scheduled(regularization.l1) * sign(theta), scale)
        if regularization.l2:
            grad = grad + _scaled(self.values.scheduled(regularization.l2) * theta, scale)
        return grad

    def _update_run(
        self,
        treatment: _Treatment,
        key: str,
        vectors: Sequence[Tensor],
        fault: Tensor,
        penalty: Tensor | None,
        steps: Tensor | None,
    ) -> None:
        """`key` names one of the run's parameters, which are all of one age."""
        (number, cohort, scale, limit, regularization, *_), (gradient, theta, *state) = treatment, vectors
        block = self.blocks[number]
        rule, scheduled = block.unit_rule or block.updater, self.values.scheduled
        rate = self.rates[number] if block.unit_rule else None

        grad = _scaled(gradient, scale.gradient)
        if regularization.as_in_keras:
            grad = self._penalized(grad, regularization, theta, scale.penalties)
        if limit is not None:
            grad = clip(grad, -limit, limit)
        if not regularization.as_in_keras:
            grad = self._penalized(grad, regularization, theta)
        coefficients = self.values.define((rule, cohort), self.ages.coefficients(rule, key, self.values))
        step, *new_state = rule.rule(
            grad,
            *state,
            *(_scaled(coefficients[i], None if i else rate) for i in range(coefficients.size)),
            **{name: value for name, value in (("param", theta), ("norm", self._norm)) if rule.asks_for(name)},
        )
        if regularization.weight_decay:
            decay: Operand = scheduled(regularization.weight_decay)
            if regularization.decay_by_rate and rule.has_learning_rate:
                decay = decay * _scaled(self.values.define((rule, "rate"), lambda i, e: (rule.rate_at(i, e),)), rate)
            step = step + decay * theta

        new_theta = theta - step
        ok = is_finite(reduce(operator.add, new_state, new_theta))
        statements = [Statement(old, where(ok, new, old)) for old, new in zip(state, new_state, strict=True)]
        if steps is None:
            statements.append(Statement(theta, where(ok, new_theta, theta)))
        else:
            statements.append(Statement(steps, where(ok, step, 0)))
        if penalty is not None and (term := self._penalty(regularization, theta)) is not None:
            statements.append(Statement(penalty, term, "sum"))
        self.ops.map(*statements, Statement(fault, ~ok, "flag"))

    def _norm(self, value: Expr) -> Tensor:
        """NaN if it overflows, so that the update reports it."""
        squares = self.ops.sum(value * value)
        return self.ops.compute(where(is_finite(squares), sqrt(squares), float("nan")))

    def constrain(self, chosen: Callable[[Param], bool] = is_supervised) -> None:
        for group in self.groups:
            for constraint in group.settings.constraints or ():
                for param in group.params:
                    if chosen(param) and constraint.applies_to(param.spec):
                        values = param.view(self.params)
                        constrained = constraint.suited_to(param.spec).constrained(self.ops, values)
                        self.ops.assign(values, where(is_finite(constrained), constrained, values))


def _variables(params: Sequence[Param], as_in_keras: bool) -> list[list[Param]]:
    """Each parameter alone, but for the two biases of a GRU, which are one variable in Keras."""
    runs = groupby(params, lambda param: "b" if as_in_keras and param.spec.key == "rb" else param.spec.key)
    return [list(run) for _, run in runs]


def _scaled(value: Expr, scale: Tensor | None) -> Expr:
    return value if scale is None else value * scale
