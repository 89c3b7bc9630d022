"""Images in tar archives and folders.

`inputs` says what a path names, `listing` which files are in it, and `index` their order and
their sidecars. `samples` labels them and chooses which to keep, and `columns` reads those.
"""

from lazyds.sources.images.source import Images

__all__ = ["Images"]
