"""What HDF5, Zarr and NumPy share: from the arrays of some files to one table of samples."""
