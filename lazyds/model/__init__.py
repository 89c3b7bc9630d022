"""The data model, in which sources, caches and adapters meet.

A `Table` is a dataset as lazyds reads it: a `Column` for each variable. `to_dataset` dresses one
as an `xarray.Dataset`, and `from_dataset` gets it back, with the direct reader of each variable
that is provably untouched.
"""
