"""The files in tars, zips and folders: which there are, and their bytes."""
