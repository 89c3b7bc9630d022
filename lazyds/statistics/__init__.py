"""The arithmetic and the networks behind `moments`. Only `networks` imports torch."""
