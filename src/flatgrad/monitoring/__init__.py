"""Tools around `fit`: callbacks, evaluation and reports."""
