"""From columns to a finished build."""
