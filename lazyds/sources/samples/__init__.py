"""Samples that are made of several files, such as an image and its mask."""
