"""Real Deeplearning4j, driven from Python, for tests and benchmarks."""
