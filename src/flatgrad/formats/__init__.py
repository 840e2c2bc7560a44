"""Files and other libraries: reading, writing and conversion."""
