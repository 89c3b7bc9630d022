"""Images: which variables hold them, and how their bytes become pixels. It needs no torch."""
