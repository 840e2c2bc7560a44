"""Opening a model file."""

import warnings
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from flatgrad.backends import make_backend
from flatgrad.core.checks import check_count
from flatgrad.core.limits import DEFAULT_LIMITS, Limits
from flatgrad.errors import ConfigurationError, FlatgradWarning, FormatError, UnsupportedError, look_up
from flatgrad.formats import normalizers
from flatgrad.formats.dl4j import legacy, sidecar
from flatgrad.formats.dl4j.absent import AbsentNormalizer, hides_its_state
from flatgrad.formats.dl4j.bounds import claims
from flatgrad.formats.dl4j.contents import BOOKMARK, CONFIGURATION, PARAMS, STATE, UNDERSTOOD, Contents, Origin, opened
from flatgrad.formats.dl4j.reader import Structure, read_structure
from flatgrad.formats.dl4j.schema import Reading, get
from flatgrad.formats.dl4j.stand_ins import stand_in_wiring, take_back
from flatgrad.formats.dl4j.vectors import in_other_block_order, in_other_layout
from flatgrad.formats.streams import Readable
from flatgrad.layers.base import Shape
from flatgrad.network.network import Network
from flatgrad.network.records import restore_metadata
from flatgrad.runtime.state import aligned_zeros

_CONV1D_LAYOUTS = {name: name for name in ("out_in_kernel", "kernel_in_out")}
_JAVA_UPDATER = "updater.bin"


def load(
    source: Readable,
    *,
    custom: Mapping[str, Any] | Iterable[Any] = (),
    normalizer: Any = None,
    input_shape: Any = None,
    conv1d_layout: str | None = None,
    load_updater: bool = True,
    limits: Limits = DEFAULT_LIMITS,
    dtype: DTypeLike | None = None,
    device: str = "cpu",
    backend: str | None = None,
    threads: int | None = None,
    precision: str | None = None,
) -> Any:
    """Open a model from a path, bytes or an open binary file, written by `save` or by any DL4J from 0.4 on.

    Returns a `MultiLayerNetwork` or a `ComputationGraph`. Nothing in the file is ever run, imported or unpickled.

    Args:
        custom: User-defined classes and loss functions by their name in the file, Java's or Python's; or just those.
            Without those that only training needs, the model predicts and saves, but `fit` refuses.
        normalizer: The model's normalizer, or its file, if that is kept beside the model.
        input_shape: The shape of one example, or a dict of those by input, to fix sizes that the file leaves open.
        conv1d_layout: How a file from DL4J holds 1-D convolution weights: "out_in_kernel" up to 1.0.0-beta7,
            "kernel_in_out" from M1 on. It is needed only where the file does not show it.
        load_updater: False starts with fresh updater state.
        limits: How large the file may claim to be.
        dtype: float32 or float64; by default the file's, and float32 for half precision.
        device, backend, threads, precision: Where and how it runs, as for any `Network`.
    """
    layout = None if conv1d_layout is None else look_up("conv1d_layout", conv1d_layout, _CONV1D_LAYOUTS)
    with opened(source, limits) as contents:
        loader = _Loader(contents, _by_name(custom))
        if dtype is None:
            dtype = "float64" if contents.header(PARAMS).type_name == "DOUBLE" else "float32"
        # A mistake in these is the caller's, and must not pass for one in the file.
        element = make_backend(dtype, threads, device, backend, precision).dtype
        structure = loader.structure(_input_shapes(input_shape, contents.plan.inputs), layout)
        placement = {"device": device, "backend": backend, "threads": threads, "precision": precision}
        net = loader.restored(structure, element, load_updater, **placement)
        loader.restore_extras(net, normalizer)
    for message in loader.warnings:
        warnings.warn(message, FlatgradWarning, stacklevel=2)
    return net


def _by_name(custom: Mapping[str, Any] | Iterable[Any] | None) -> dict[str, type]:
    classes: list[Any] = list(custom.values() if isinstance(custom, Mapping) else custom or ())
    if not all(callable(kind) for kind in classes):
        raise ConfigurationError(
            f"custom must map names to classes or functions, such as {{'MyLayer': MyLayer}}, but is {custom!r}."
        )
    return dict(custom) if isinstance(custom, Mapping) else {kind.__name__: kind for kind in classes}


def _input_shapes(given: Any, inputs: list[str]) -> dict[str, Shape]:
    if given is None:
        return {}
    shapes = given if isinstance(given, Mapping) else {inputs[0]: given} if len(inputs) == 1 else {None: given}
    if not set(shapes) <= set(inputs) or not all(
        isinstance(shape, tuple | list) and shape for shape in shapes.values()
    ):
        raise ConfigurationError(f"input_shape must be a tuple, or tuples by the names {inputs}, but is {given!r}.")
    return {
        str(name): tuple(size if size is None else check_count("Each size of input_shape", size) for size in shape)
        for name, shape in shapes.items()
    }


class _Loader:
    def __init__(self, contents: Contents, custom: dict[str, type]) -> None:
        self.contents, self.title, self.limits = contents, contents.title, contents.limits
        self.reading = Reading(custom)
        self.warnings: list[str] = []
        self.has_old_state = False
        self.unread: dict[str, bytes] = {}

    def structure(self, shapes: dict[str, Shape], conv1d_layout: str | None) -> Structure:
        contents = self.contents
        if contents.exact:
            with contents.blaming(sidecar.ENTRY):
                structure = contents.exact.structure(self.reading.custom, self.limits)
            structure.inputs |= shapes
            self.reading.java_classes |= contents.exact.java_classes
            return structure
        self.reading.conv1d_layout = conv1d_layout or self.detected_layout()
        with contents.blaming(CONFIGURATION):
            optimizer = get(contents.plan.shared, "optimizationAlgo", str, "STOCHASTIC_GRADIENT_DESCENT")
            if optimizer != "STOCHASTIC_GRADIENT_DESCENT":
                self.reading.notices.append(
                    f"The model's file names the optimizer {optimizer}, which uses a line search. "
                    "flatgrad trains it by plain gradient descent with its updater."
                )
            return read_structure(contents.document, contents.plan, self.reading, shapes)

    def detected_layout(self) -> str:
        is_recent = self.contents.sidecar is not None or len(self.contents.header(PARAMS).shape) == 1
        layout, is_certain = legacy.conv1d_layout(self.contents.document, has_flat_vector=is_recent)
        if not is_certain:
            raise UnsupportedError(
                f"{self.title} does not show which DL4J wrote it, and releases lay out 1-D convolution weights "
                'differently. Pass conv1d_layout="out_in_kernel" for 1.0.0-beta7, or "kernel_in_out" for a later one; '
                "on the command line, --conv1d-layout. To find out, try both with flatgrad verify."
            )
        return layout

    def restored(self, structure: Structure, dtype: np.dtype, load_updater: bool, **placement: Any) -> Network:
        """The network with its training state, by way of its stand-in if the file holds one."""
        wiring = None
        if self.contents.exact:
            with self.contents.blaming(sidecar.ENTRY):
                wiring = stand_in_wiring(structure.graph())
        held = self.network(
            replace(structure, wiring=wiring or structure.wiring), dtype, **({} if wiring else placement)
        )
        state = self.state(held) if load_updater else None
        self.restore_training(held, state)
        net = held
        if wiring is not None:
            params = aligned_zeros(structure.graph().n_params, dtype)
            net = structure.build(params=params, dtype=dtype, iteration=held.iteration, epoch=held.epoch, **placement)
            take_back(net, held)
            net.position, net.fit_notice = held.position, held.fit_notice
        if is_unread := STATE in self.unread:  # it will be saved again as it is
            net.updater.ages = dict.fromkeys(net.updater.ages, net.iteration)
        if self.contents.exact and (is_unread or state is not None):
            with self.contents.blaming(sidecar.ENTRY):
                net.updater.ages = self.contents.exact.ages
        return net

    def network(self, structure: Structure, dtype: np.dtype, **placement: Any) -> Network:
        contents = self.contents
        if PARAMS not in contents.archive.entries:
            raise FormatError(f"Cannot load {self.title}: it has a configuration, but no {PARAMS} with the weights.")
        stored = contents.header(PARAMS).size
        self.limits.check("parameters", f"The number of parameters in {self.title}", stored)
        with contents.blaming(sidecar.ENTRY if contents.exact else CONFIGURATION):
            graph = structure.graph()
            for claim in claims(graph):
                self.limits.check(*claim)
            if graph.n_params != stored:
                raise FormatError(f"It describes {graph.n_params:,} parameters, but {PARAMS} holds {stored:,}.")
        values = contents.vector(PARAMS)
        params = aligned_zeros(values.size, dtype)
        with np.errstate(over="ignore", invalid="ignore"):
            params[:] = values
        if bad := np.count_nonzero(~np.isfinite(params)):
            self.warnings.append(
                f"{bad:,} of the {params.size:,} parameters in {self.title} are NaN or infinite, so its predictions "
                "will be too. Its training had probably diverged before it was saved."
            )
        with contents.blaming(CONFIGURATION):
            counts = {"iteration": contents.iteration, "epoch": contents.epoch}
            return structure.build(params=params, dtype=dtype, **counts, **placement)

    def restore_training(self, net: Network, state: np.ndarray | None) -> None:
        contents = self.contents
        state = net.to_numpy(net.updater.state) if state is None else state
        if contents.exact:
            net.params, state = in_other_layout(net, net.to_numpy(net.params), state, for_file=False)
        with np.errstate(over="ignore", invalid="ignore"):
            net.updater.state = state
        with contents.blaming(CONFIGURATION):
            net.position = contents.exact.position if contents.exact else (0, 0)
        net.fit_notice = contents.exact.fit_notice if contents.exact else " ".join(self.reading.notices) or None

    def state(self, net: Network) -> np.ndarray | None:
        """The file's updater state, or None to start fresh."""
        contents, needed = self.contents, len(net.updater.state)
        if not (stored := contents.header(STATE).size):
            if needed and _JAVA_UPDATER in contents.archive.entries:
                self.warnings.append(
                    f"The updater state in {self.title} is a Java-serialized object ({_JAVA_UPDATER}), which only "
                    "DL4J 0.4 can read. Training starts with fresh state; predictions are not affected."
                )
            return None
        if any(hides_its_state(block.updater) for block in net.updater.blocks):
            self.unread[STATE] = contents.archive.read(STATE)
            return None
        if stored != needed:
            problem = f"{self.title} holds {stored:,} values of updater state, but its updaters need {needed:,}"
            if contents.dialect.is_current:
                raise FormatError(f"{problem}. To start with fresh state, pass load_updater=False.")
            self.warnings.append(f"{problem}. Training starts with fresh state; predictions are not affected.")
            return None
        self.has_old_state = not contents.dialect.has_blocks
        if self.has_old_state:
            return legacy.regrouped_state(contents.vector(STATE), net)
        return in_other_block_order(net, contents.vector(STATE), for_file=False)

    def restore_extras(self, net: Network, normalizer: Any) -> None:
        contents, archive = self.contents, self.contents.archive
        foreign = {name: archive.read(name) for name in archive.entries if name and name not in UNDERSTOOD}
        foreign |= self.unread
        if normalizer is not None:
            is_object = hasattr(normalizer, "normalize_input")
            net.normalizer = normalizer if is_object else normalizers.load_normalizer(normalizer, limits=self.limits)
        elif normalizers.ENTRY in archive.entries:
            data = archive.read(normalizers.ENTRY)
            try:
                net.normalizer = normalizers.read_normalizer(data, self.title, self.limits)
                if contents.sidecar:
                    contents.sidecar.name_columns(net.normalizer)
            except UnsupportedError as error:
                net.normalizer = AbsentNormalizer(data, str(error))
                self.warnings.append(f"{error} Give one as normalizer=, or scale the model's inputs yourself.")
        net.normalizes = contents.sidecar.normalizes if contents.sidecar else None
        restore_metadata(net.engine, contents.sidecar.metadata if contents.sidecar else {})
        if contents.exact and BOOKMARK in archive.entries:
            net.engine.state.bookmark = archive.read(BOOKMARK)
        net.origin = Origin(contents.release, contents.document, foreign, self.reading.java_classes, self.has_old_state)
