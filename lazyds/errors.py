"""The errors and the warning that lazyds raises about users' data."""

import os
import sys
import warnings


class LazydsError(Exception):
    """Base of every error about a user's files, datasets or caches."""


class SourceError(LazydsError, ValueError):
    """A source file cannot be read as asked."""


class MissingFileError(LazydsError, FileNotFoundError):
    """A source file, or one that it links to, does not exist."""


class ChecksumError(SourceError):
    """A file does not have the checksum declared for it."""


class DatasetError(LazydsError, ValueError):
    """A dataset does not fit the data model, or what was asked of it."""


class CacheError(LazydsError):
    """A cache is damaged, in a newer format, or cannot be written.

    It is no `OSError`, so that code which retries or ignores those lets it through.
    """


class LazydsWarning(UserWarning):
    """Something was left out, or is slower than it could be."""


def warn(message: str) -> None:
    """Issue a `LazydsWarning` that points at the user's line, however deep the call."""
    package = os.path.dirname(__file__) + os.sep
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_code.co_filename.startswith(package):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, LazydsWarning, stacklevel=level)
