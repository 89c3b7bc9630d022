"""Presets that stand in for other projects' data preparation. Import the one you need."""
