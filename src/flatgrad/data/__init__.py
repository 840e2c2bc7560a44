"""Batches, normalizers, and readers of tables and images."""
