"""`Images`: the order, classes and pixels of the images in archives."""
