"""The networks that DL4J builds for the matrix, by "group/name"."""

from tests.conformance.cases import feed_forward, graphs, sequences, spatial, training

_GROUPS = {
    "layer": feed_forward.LAYERS,
    "activation": feed_forward.ACTIVATIONS,
    "loss": feed_forward.LOSSES,
    "updater": training.UPDATERS,
    "schedule": training.SCHEDULES,
    "normalization": training.NORMALIZATIONS,
    "constraint": training.CONSTRAINTS,
    "noise": training.NOISE,
    "convolution": spatial.CONVOLUTIONS,
    "pooling": spatial.POOLING,
    "resizing": spatial.RESIZING,
    "preprocessor": spatial.PREPROCESSORS,
    "recurrent": sequences.RECURRENT,
    "attention": sequences.ATTENTION,
    "vertex": graphs.VERTICES,
    "graph": graphs.RANDOM_GRAPHS,
}
CASES = {f"{group}/{name}": case for group, cases in _GROUPS.items() for name, case in cases.items()}
