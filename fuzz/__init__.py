"""Fuzzing of everything that flatgrad reads. See docs/reliability.md."""
