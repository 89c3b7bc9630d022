from lazyds.model.draws import Seeds, draw, seed_of, uniform

__all__ = ["Seeds", "draw", "seed_of", "uniform"]
