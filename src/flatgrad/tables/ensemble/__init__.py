"""From a table to an ensemble that is one network, with no settings."""
