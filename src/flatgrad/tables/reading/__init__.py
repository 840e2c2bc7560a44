"""Tables as people save them: reading their cells, and turning their columns into features and labels."""
