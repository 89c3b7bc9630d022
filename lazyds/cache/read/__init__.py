"""From a finished build to columns."""
