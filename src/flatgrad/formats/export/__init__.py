"""Networks as standard array operators, in the vocabulary of ONNX.

The mapping is written once, against a `Builder`. One builder writes an ONNX graph, and another calls PyTorch.
"""
