"""modelforge's datasets, from their YAML files to caches that hold the same samples."""

from lazyds.recipes.modelforge.recipe import materialize, source

__all__ = ["materialize", "source"]
