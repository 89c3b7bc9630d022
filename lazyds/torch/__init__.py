"""PyTorch adapters. Only this package imports torch."""
