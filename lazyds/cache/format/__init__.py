"""All that cache format 1 freezes."""
