"""Tables: `reading/` makes features of them, `ensemble/` trains the default model, and `answers/` serves a model."""
