"""`HDF5`: files whose arrays share their first axis."""
