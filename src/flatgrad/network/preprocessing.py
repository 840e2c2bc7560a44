"""The way from a user's data to a network's `Examples`: checks, the normalizer, and blocks of bulky data."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from flatgrad.data.batching import Batch, as_batch, as_rows, feature_data, labelled_data
from flatgrad.data.blocks import block_rows, in_blocks
from flatgrad.data.loading import Loader
from flatgrad.errors import ConfigurationError, ShapeError
from flatgrad.network.loading import inference_batches
from flatgrad.runtime.engine import Engine
from flatgrad.runtime.labels import check_assumed_loss, with_checked_labels
from flatgrad.runtime.normalizing import normalized, output_maps, pulled_back
from flatgrad.runtime.validation import Examples, UserArrays, by_name, count_rows

T = TypeVar("T")


class Preprocessing:
    """A network's `preprocessing`.

    Attributes:
        normalizes: Whether the latest training went through the normalizer, or None if that is unknown.
        gradients_normalized: The same for the gradient vector, until it is applied.
    """

    def __init__(self, engine: Engine) -> None:
        self._engine, self._state, self._validator = engine, engine.state, engine.validator
        self.normalizes: bool | None = None
        self.gradients_normalized: bool | None = None

    def should_normalize(self, normalize: bool | None) -> bool:
        """What a call does with its argument `normalize`: without one, what training did."""
        if normalize is not None:
            return bool(normalize)
        if self._validator.normalizer is None:
            return False
        if self.normalizes is None and not self._state.is_untrained:
            raise ConfigurationError(
                "This model has a normalizer, but no record of whether it was trained through it. Pass normalize=True "
                "for raw data, or normalize=False for data that is scaled already. To choose for all calls, set "
                "net.normalizes to True or False."
            )
        return bool(self.normalizes)

    def record_normalizing(self, normalize: bool) -> None:
        """Note how the network is being trained. Training says nothing about a normalizer that is assigned later."""
        if self._validator.normalizer is not None:
            self.normalizes = normalize

    def scaled(self, examples: Examples, normalize: bool) -> Examples:
        return normalized(examples, self._validator) if normalize else examples

    def features(self, x: Any, mask: Any, normalize: bool) -> Examples:
        return self.scaled(self._validator.features(x, mask), normalize)

    def labelled(self, batch: Batch, normalize: bool) -> Examples:
        return with_checked_labels(self.scaled(self._validator.labelled(batch), normalize), self._validator)

    def with_errors(self, features: Examples, error: UserArrays, normalize: bool) -> Examples:
        """Scaled features, and the gradient at each output in its port "error/"."""
        validator, examples = self._validator, dict(features)
        restoring = output_maps(validator, validator.dtype) if normalize else {}
        for name, values in by_name("error", error, validator.graph.outputs, required=True).items():
            given = as_rows("error", values, validator.dtype)
            if given.shape[1:] != (wanted := validator.outer(validator.shapes(examples)[name])):
                raise ShapeError(
                    f"Output {name!r} has shape {wanted} per example, but its error has shape {given.shape}."
                )
            if not len(given) or (len(given) != count_rows(examples) and not validator.graph.changes_batch):
                raise ShapeError(f"x has {count_rows(examples)} rows, but the error of {name!r} has {len(given)}.")
            examples["error/" + name] = pulled_back(given, restoring.get(name), validator)
        return examples

    def to_train_on(self, batch: Batch, normalize: bool) -> Examples:
        with self.training_on(batch, normalize):
            examples = self._validator.labelled(batch, keep_sparse=not normalize)
            check_assumed_loss(examples, self._validator)
            return with_checked_labels(self.scaled(examples, normalize), self._validator)

    @contextmanager
    def training_on(self, batch: Batch, normalize: bool) -> Iterator[None]:
        """Around the checks of a training batch. If they pass, its columns and its scaling are recorded."""
        with self._validator.learning_columns(batch, normalize=normalize, is_first=self._state.is_untrained):
            yield
        self.record_normalizing(normalize)

    def data_for(self, call: str, given: Batch) -> Batch | Iterable[Any]:
        """The arguments of `call` as one batch, or as the iterable of batches that they are."""
        data = labelled_data(call, given, [len(shape) for shape in self._validator.graph.inputs.values()])
        return inference_batches(self._engine, data, labelled=True) if isinstance(data, Loader) else data

    def features_for(self, x: Any, mask: Any) -> Batch | Iterable[Batch]:
        """`data_for`, for calls that need no labels."""
        x = inference_batches(self._engine, x, labelled=False) if isinstance(x, Loader) else x
        return feature_data(x, mask, len(self._validator.graph.inputs))

    def over_blocks(
        self, data: Batch | Iterable[Any], work: Callable[[Batch], T], *, whole: bool = False, is_copied: bool
    ) -> list[T]:
        """The result of `work` on each batch, and unless they must stay `whole`, on each block of a bulky one."""
        results: list[T] = []
        whole = whole or self._validator.graph.changes_batch
        for batch in [data] if isinstance(data, Batch) else map(as_batch, data):
            size = None if whole else block_rows(batch, self._validator.dtype, is_copied=is_copied)
            results += in_blocks(batch, size, work)
        return results
