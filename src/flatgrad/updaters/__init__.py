"""From a gradient to new parameters. This package knows parameter specs, never layers."""
