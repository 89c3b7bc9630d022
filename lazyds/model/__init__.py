"""Where sources, caches and adapters meet: a `Table` of `Column`s. It needs only NumPy."""
