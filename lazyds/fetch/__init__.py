"""From a path or a URL to a checked file on this machine."""
