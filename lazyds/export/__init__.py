"""Writing datasets in other formats."""
