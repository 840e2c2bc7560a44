"""Graph vertices, and random graphs whose flat order depends on DL4J's way of breaking ties."""

import numpy as np

from conformance.expressions import java
from tests.conformance.cases.case import (
    FLAT,
    IMAGE,
    SEQUENCE,
    Vertex,
    cnn_loss,
    dense,
    graph,
    output,
    pointwise,
    rnn,
    rnn_output,
)
from tests.conformance.cases.feed_forward import CRASH, batch_norm
from tests.conformance.cases.sequences import masked, truncated
from tests.conformance.cases.spatial import conv1d

_FAMILIES = {FLAT: (dense, output), SEQUENCE: (rnn, rnn_output), IMAGE: (pointwise, cnn_loss)}


def joined(vertex, count=1, shape=FLAT, head=None, **options):
    """`count` layers on the input, the vertex on them, and an output layer."""
    make_layer, make_head = _FAMILIES[shape]
    branches = {name: (make_layer(), "x") for name in "abc"[:count]}
    return graph({"x": shape}, branches | {"v": (vertex, *branches), "out": (head or make_head(), "v")}, **options)


def element_wise(op):
    return Vertex("ElementWiseVertex", op)


def stacked(shape):
    make_layer, make_head = _FAMILIES[shape]
    vertices = {
        "a": (make_layer(), "x"),
        "b": (make_layer(), "x"),
        "both": (Vertex("StackVertex"), "a", "b"),
        "shared": (make_layer(), "both"),
        "first": (Vertex("UnstackVertex", 0, 2), "shared"),
        "second": (Vertex("UnstackVertex", 1, 2), "shared"),
        "out": (make_head(), "first", "second"),
    }
    return graph({"x": shape}, vertices)


ENCODER_DECODER = graph(
    {"x": SEQUENCE},
    {
        "encoder": (rnn(), "x"),
        "last": (Vertex("LastTimeStepVertex", "x"), "encoder"),
        "repeated": (Vertex("DuplicateToTimeSeriesVertex", "x"), "last"),
        "decoder": (rnn(), "repeated", "x"),
        "out": (rnn_output(), "decoder"),
    },
)
TWO_HEADS = {"a": (dense(), "x", "z"), "out": (output(), "a"), "side": (output(3, lossFunction=java.LossMSE()), "a")}

VERTICES = {
    "merge": joined(Vertex("MergeVertex"), 3),
    "merge_sequences": masked(joined(Vertex("MergeVertex"), 2, SEQUENCE)),
    "merge_images": joined(Vertex("MergeVertex"), 2, IMAGE),
    "merge_nhwc": joined(Vertex("MergeVertex"), 2, IMAGE, output(), channels_last=True),
    **{op.lower(): joined(element_wise(op), 3) for op in ["Add", "Product", "Average", "Max"]},
    "subtract": joined(element_wise("Subtract"), 2),
    "max_tie": graph({"x": FLAT}, {"a": (dense(), "x"), "v": (element_wise("Max"), "a", "a"), "out": (output(), "v")}),
    "product_broadcast": graph(
        {"x": FLAT},
        {"a": (dense(), "x"), "b": (dense(1), "x"), "v": (element_wise("Product"), "a", "b"), "out": (output(), "v")},
    ),
    "subset": joined(Vertex("SubsetVertex", 1, 2)),
    "subset_images": joined(Vertex("SubsetVertex", 1, 1), shape=IMAGE),
    "stack": stacked(FLAT),
    "stack_sequences": masked(stacked(SEQUENCE)),
    "scale": joined(Vertex("ScaleVertex", -1.5)),
    "shift": joined(Vertex("ShiftVertex", 0.75)),
    "l2_normalize": joined(Vertex("L2NormalizeVertex")),
    "l2_normalize_images": joined(Vertex("L2NormalizeVertex"), shape=IMAGE),
    "l2_normalize_channels": joined(Vertex("L2NormalizeVertex", [1], 1e-8), shape=IMAGE).having(untrainable=CRASH),
    "l2_distance": joined(Vertex("L2Vertex"), 2),
    "reshape": joined(Vertex("ReshapeVertex", -1, 4, 2, 5), shape=IMAGE),
    "preprocessor": joined(
        Vertex("PreprocessorVertex", java.CnnToFeedForwardPreProcessor(5, 4, 2)), shape=IMAGE, head=output()
    ),
    "pool_helper": graph(
        {"x": (2, 4, 4)}, {"a": (pointwise(), "x"), "v": (Vertex("PoolHelperVertex"), "a"), "out": (cnn_loss(), "v")}
    ),
    "frozen": graph({"x": FLAT}, {"v": (Vertex("FrozenVertex", java.ScaleVertex(2.0)), "x"), "out": (output(), "v")}),
    "frozen_layer": graph(
        {"x": FLAT}, {"a": (dense(), "x"), "ice": (java.FrozenLayer(dense()), "x"), "out": (output(), "a", "ice")}
    ),
    "encoder_decoder": ENCODER_DECODER,
    "encoder_decoder_masks": masked(ENCODER_DECODER),
    "reverse": joined(Vertex("ReverseTimeSeriesVertex"), shape=SEQUENCE),
    "reverse_masks": masked(joined(Vertex("ReverseTimeSeriesVertex", "x"), shape=SEQUENCE)),
    "two_inputs_and_outputs": graph({"x": FLAT, "z": (2,)}, TWO_HEADS, ["side", "out"], l2=0.1).having(
        label_mask="rows"
    ),
    "feature_mask": joined(element_wise("Add"), 2).having(mask="rows"),
    "lstm_masks": masked(
        graph({"x": SEQUENCE}, {"a": (java.Bidirectional(rnn(2, "LSTM")), "x"), "out": (rnn_output(), "a")})
    ),
    "lstm_feature_mask_only": graph({"x": SEQUENCE}, {"a": (rnn(2, "LSTM"), "x"), "out": (rnn_output(), "a")}).having(
        mask="steps"
    ),
    "conv1d_mask": graph(
        {"x": SEQUENCE}, {"a": (conv1d(convolutionMode="Same"), "x"), "out": (rnn_output(), "a")}
    ).having(mask="steps"),
    "merge_nwc": graph(
        {"x": SEQUENCE},
        {"a": (rnn(dataFormat="NWC"), "x"), "out": (rnn_output(dataFormat="NWC"), "a", "x")},
        channels_last=True,
    ),
    "merge_one_mask": graph(
        {"x": SEQUENCE, "z": SEQUENCE}, {"a": (rnn(), "x", "z"), "out": (rnn_output(), "a")}
    ).having(mask="steps"),
    "dense_on_sequences": masked(
        graph(
            {"x": SEQUENCE},
            {
                "a": (dense(), "x"),
                "b": (dense(), "a"),
                "sum": (element_wise("Add"), "a", "b"),
                "out": (rnn_output(), "sum"),
            },
        )
    ),
    "constraint": joined(element_wise("Add"), constrainWeights=java.NonNegativeConstraint()),
    "tbptt": graph(
        {"x": SEQUENCE},
        {"a": (rnn(2, "LSTM", updater=java.Sgd(0.0)), "x"), "out": (rnn_output(), "a")},
        after=truncated(4),
    ),
}


def random_graph(seed):
    """17 to 40 vertices of equal width, so that any wrong order still has the right number of parameters."""
    rng = np.random.RandomState(seed)
    names, vertices = ["x", "z"], {}
    updaters = [java.Adam(0.01), java.Adam(0.01), java.Nesterovs(0.05), java.Sgd(0.1)]
    for number in range(rng.randint(17, 40)):
        sources = [str(name) for name in rng.choice(names[: len(names) // 2 + 1], 2, replace=False)]
        kinds = [(dense(2, updater=updaters[rng.randint(4)]), sources[0]), (element_wise("Average"), *sources)]
        vertices[f"v_{number}"] = [*kinds, kinds[0], (batch_norm(), sources[0])][rng.choice(4, p=[0.4, 0.2, 0.3, 0.1])]
        names.append(f"v_{number}")
    used = {source for _, *sources in vertices.values() for source in sources}
    vertices["all"] = (element_wise("Add"), *[name for name in names if name not in used])
    vertices["out"] = (output(), "all")
    shuffled = {str(name): vertices[name] for name in rng.permutation(list(vertices))}
    return graph({"x": (2,), "z": (2,)}, shuffled)


RANDOM_GRAPHS = {
    **{f"stored_order_{seed}": random_graph(seed) for seed in range(2)},
    **{f"computed_order_{seed}": random_graph(seed).having(without_order=True) for seed in range(2, 8)},
}
