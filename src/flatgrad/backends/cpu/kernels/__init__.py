"""Kernel generators. Each takes an `Emitter`, and its docstring lists the arguments of the kernel that it writes."""
