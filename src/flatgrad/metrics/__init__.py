"""Figures of how well outputs match labels, for `evaluate`, `fit` and Spark alike."""
