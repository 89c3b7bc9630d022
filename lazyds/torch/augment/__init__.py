"""The built-in augmentations, fused with decoding."""
