"""`StreamDataset`: its order, its position, and reading ahead."""
