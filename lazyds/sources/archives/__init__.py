"""The files in tars and folders: which there are, and their bytes."""
