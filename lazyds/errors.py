"""The errors and the warning that lazyds raises about users' data."""

import os
import sys
import warnings


class LazydsError(Exception):
    """Base of every error about a user's files, datasets or caches.

    Examples:
        >>> import lazyds
        >>> try:
        ...     ds = lazyds.open("absent.h5")
        ... except lazyds.LazydsError as error:
        ...     print(type(error).__name__)
        MissingFileError
    """


class SourceError(LazydsError, ValueError):
    """A source file cannot be read as asked.

    Examples:
        >>> import lazyds, numpy as np
        >>> np.savez("points.npz", x=np.ones(3))
        >>> lazyds.open(lazyds.NumPy("points.npz", keys=["y"]))
        Traceback (most recent call last):
        lazyds.errors.SourceError: ...
    """


class MissingFileError(LazydsError, FileNotFoundError):
    """A source file, or one that it links to, does not exist.

    Examples:
        >>> import lazyds
        >>> lazyds.open("absent.h5")
        Traceback (most recent call last):
        lazyds.errors.MissingFileError: ...absent.h5 does not exist...
    """


class ChecksumError(SourceError):
    """A file does not have the checksum declared for it.

    Examples:
        >>> import lazyds, numpy as np
        >>> np.save("points.npy", np.ones(3))
        >>> lazyds.open(lazyds.NumPy("points.npy", checksum="md5:" + 32 * "0"))
        Traceback (most recent call last):
        lazyds.errors.ChecksumError: ...
    """


class DatasetError(LazydsError, ValueError):
    """A dataset does not fit the data model, or what was asked of it.

    Examples:
        >>> import lazyds, xarray as xr
        >>> lazyds.select(xr.Dataset({"x": ("time", [1, 2, 3])}), [0])  # it has no `sample`
        Traceback (most recent call last):
        lazyds.errors.DatasetError: ...
    """


class CacheError(LazydsError):
    """A cache is damaged, in a newer format, or cannot be written.

    It is no `OSError`, so that code which retries or ignores those lets it through.

    Examples:
        >>> import lazyds, pathlib, xarray as xr
        >>> cached = lazyds.materialize(xr.Dataset({"x": ("sample", [1, 2, 3])}), cache_dir="trial")
        >>> pathlib.Path(cached.encoding["source"], "x", "c.0").unlink()
        >>> lazyds.verify(cached)
        Traceback (most recent call last):
        lazyds.errors.CacheError: ...
    """


class LazydsWarning(UserWarning):
    """Something was left out, or is slower than it could be.

    Examples:
        >>> import lazyds, warnings, xarray as xr
        >>> ds = xr.Dataset({"x": ("sample", [1, 2])})
        >>> with warnings.catch_warnings(action="error", category=lazyds.LazydsWarning):
        ...     lazyds.split(ds, [0.9, 0.1], seed=0)  # the second part is empty
        Traceback (most recent call last):
        lazyds.errors.LazydsWarning: ...
    """


def warn(message: str) -> None:
    """Issue a `LazydsWarning` that points at the user's line, however deep the call."""
    package = os.path.dirname(__file__) + os.sep
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_code.co_filename.startswith(package):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, LazydsWarning, stacklevel=level)
