"""Reads an `ImageFolder` or `Augmented` data as a network needs it."""

from dataclasses import replace

from flatgrad.core.checks import check_count
from flatgrad.data.loading import Batches, Loader, batch_sizes, in_order
from flatgrad.data.normalizers import ImageScaler
from flatgrad.data.notices import notify
from flatgrad.data.wanted import Wanted
from flatgrad.runtime.engine import Engine
from flatgrad.runtime.statistics import last_batch, values_per_row


def inference_batches(engine: Engine, loader: Loader, *, labelled: bool) -> Batches:
    _note_unscaled_pixels(engine, loader)
    return in_order(loader, _wanted_by(engine), labelled=labelled, threads=_threads(engine))


def training_batches(
    engine: Engine, loader: Loader, batch_size: int, shuffle: bool, *, labelled: bool = True
) -> Batches:
    """Their order and their sizes are those that `fit` gives to arrays."""
    state, size = engine.state, loader.batch_size or check_count("batch_size", batch_size)
    smallest = {name: tuple(side or 1 for side in node.shape) for name, node in state.graph.nodes.items()}
    last = last_batch(loader.n_examples, size, values_per_row(state.graph, smallest))
    return replace(
        in_order(loader, _wanted_by(engine), labelled=labelled, threads=_threads(engine)),
        sizes=batch_sizes(loader.n_examples, size, last),
        training=True,
        shuffle=shuffle,
        seed=state.seed if loader.seed is None else loader.seed,
        epoch=lambda: state.epoch,
    )


def start_training(engine: Engine, loader: Loader, normalize: bool | None, normalizes: bool | None) -> bool | None:
    """Have the network keep what the loader says about its data. Returns `normalize`, settled for raw pixels.

    Args:
        normalizes: What the network's earlier training did.
    """
    state, validator = engine.state, engine.validator
    learned = loader.metadata_for(_wanted_by(engine))
    if loader.has_raw_pixels and normalize is not False:
        if validator.normalizer is None and state.is_untrained:
            validator.normalizer, normalizes = ImageScaler(), None
        if validator.normalizer is not None and normalizes is None:
            normalize = True
        _note_unscaled_pixels(engine, loader)
    state.metadata.update(learned)
    return normalize


def _note_unscaled_pixels(engine: Engine, loader: Loader) -> None:
    is_foreign = not engine.state.is_untrained and "images" not in engine.state.metadata
    if loader.has_raw_pixels and is_foreign and engine.validator.normalizer is None:
        notify(
            "The network has no normalizer, so it gets pixels from 0 to 255. If it was trained on others, set "
            "net.normalizer, as to fg.ImageScaler() for 0 to 1."
        )


def _wanted_by(engine: Engine) -> Wanted:
    validator, graph = engine.validator, engine.state.graph
    inputs = {name: validator.outer(shape) for name, shape in graph.inputs.items()}
    outputs = {name: validator.outer(graph.nodes[name].shape) for name in graph.outputs}
    return Wanted(engine.state.metadata, inputs, outputs, validator.channels_last, validator.dtype)


def _threads(engine: Engine) -> int | None:
    return getattr(engine.state.backend, "threads", None)
