"""1-D convolutions from either side of the change of layout between 1.0.0-beta7 and M1, which no file marks."""

from conformance.expressions import java
from tests.conformance.cases.case import SEQUENCE, graph, rnn_output, stack
from tests.conformance.cases.spatial import conv1d

_CHAIN = stack(SEQUENCE, conv1d(), rnn_output(), input_type=java.InputType.recurrent(2))
_MERGED = graph({"x": SEQUENCE}, {"a": (conv1d(), "x"), "b": (conv1d(), "x"), "out": (rnn_output(), "a", "b")})

CONVOLUTIONS = {
    "conv1d_beta4": _CHAIN.having(release="1.0.0-beta4"),
    "conv1d_beta7": _CHAIN.having(release="1.0.0-beta7", conv1d_layout="out_in_kernel"),
    "conv1d_m2": _CHAIN.having(release="1.0.0-M2", conv1d_layout="kernel_in_out"),
    "conv1d_merged_beta7": _MERGED.having(release="1.0.0-beta7"),
    "conv1d_merged_m2": _MERGED.having(release="1.0.0-M2"),
}
