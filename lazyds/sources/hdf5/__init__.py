"""What the two kinds of HDF5 source share: handles, names, types and attrs."""
