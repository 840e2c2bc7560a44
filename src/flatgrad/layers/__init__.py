"""Layers and vertices: descriptions that own no arrays, written once against `ops`."""
