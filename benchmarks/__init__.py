"""Benchmarks of lazyds against its peers; docs/benchmarks.md gives the commands and the method."""
