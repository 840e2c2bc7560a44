"""Tables: `reading/` turns them into features and labels, and `ensemble/` trains the default model on those."""
