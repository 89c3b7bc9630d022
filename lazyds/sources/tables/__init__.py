"""Tables that describe samples: reading them as people save them, and matching their keys."""
