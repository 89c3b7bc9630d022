"""One module or package for each format. Each gives a `Table`."""
