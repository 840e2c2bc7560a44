"""Parameter averaging and its message, free of any transport."""
