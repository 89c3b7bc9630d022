"""Statistics of image datasets. Only running a network imports torch."""

from lazyds.statistics.channels import ChannelStats, channel_stats
from lazyds.statistics.computing import moments
from lazyds.statistics.results import Moments, frechet_distance

__all__ = ["ChannelStats", "Moments", "channel_stats", "frechet_distance", "moments"]
