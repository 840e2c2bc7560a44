"""Activations, losses and weight initializers: formulas only."""
