"""What a source is."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol, runtime_checkable

import xarray as xr

from lazyds.errors import SourceError
from lazyds.fetch.workspace import FileDigest, Workspace
from lazyds.model.runs import Rows
from lazyds.model.table import Table


@dataclass(frozen=True)
class Identity:
    """Everything that decides what a source gives, and nothing else: no folder and no time.

    Attributes:
        name: Names the cache's folder. It is no part of the key.
        files: What is read, in order. Their checksums count, and their names do not: a source
            whose labels or order come from names puts those among its options.
        keys: The data keys asked for, as a list in any order or as a mapping. `None` is all.
        options: Each other setting that changes what is stored, as JSON values.
        revision: Raise it when a mended reader gives other data for the same files and options.
            Caches of earlier revisions are then built again.

    Examples:
        >>> import lazyds, numpy as np
        >>> np.save("points.npy", np.arange(3))
        >>> workspace = lazyds.Workspace()
        >>> (file,) = workspace.find("points.npy")
        >>> identity = lazyds.Identity(file.stem, [workspace.digest(file)], options={"step": 2})
        >>> identity.name
        'points'
    """

    name: str
    files: Sequence[FileDigest]
    keys: Sequence[str] | Mapping[str, str] | None = None
    options: Mapping[str, Any] = field(default_factory=dict)
    revision: int = 1


@runtime_checkable
class Source(Protocol):
    """A frozen, picklable description of some data. Making one does no I/O.

    Equal identities must mean equal data: lazyds reuses a cache on nothing more.

    Examples:
        >>> import dataclasses, lazyds, numpy as np, xarray as xr
        >>> @dataclasses.dataclass(frozen=True)
        ... class Count:
        ...     stop: int
        ...
        ...     def identify(self, workspace):
        ...         return lazyds.Identity("count", [], options={"stop": self.stop})
        ...
        ...     def read(self, workspace):
        ...         return xr.Dataset({"x": ("sample", np.arange(self.stop))})
        >>> lazyds.materialize(Count(3)).x.values.tolist()
        [0, 1, 2]
    """

    def identify(self, workspace: Workspace) -> Identity:
        """Say what would be read. This runs on every cache hit, so it reads no data."""

    def read(self, workspace: Workspace) -> xr.Dataset | Table:
        """Give the data, best lazily, with `sample` as the first dimension."""


class Review(NamedTuple):
    """What a built-in source makes of a table, be that fresh from its files or from a cache.

    Attributes:
        doubts: Warnings that it may be a misreading. Each names the option that reads it rightly.
        is_outdated: Whether an earlier release read it in a way that is certainly wrong.
    """

    doubts: Sequence[str] = ()
    is_outdated: bool = False


def review(source: Source, table: Table, workspace: Workspace) -> Review:
    """What the source's `_review` says. It runs on every hit, so it saves what it must read."""
    own = _built_in_method(source, "_review")
    return own(table, workspace) if own else Review()


class FilePart(NamedTuple):
    """One file's samples.

    Attributes:
        name: Names their cache's folder.
        files: Each file that their values are read from.
        key: All else that decides those values, beside the source's options, as JSON.
    """

    name: str
    files: Sequence[FileDigest]
    key: object


class Division(NamedTuple):
    """What `read` gives, and how it can be stored a file at a time.

    Attributes:
        variables: Those that are stored by part, every ragged one among them. The others are
            small, and are stored again whenever a file changes.
        owners: Each sample's place in `parts`.
        joint_options: The options of the `Identity` that no part's values depend on, or that its
            `key` stands for.
    """

    table: Table
    variables: Sequence[str]
    parts: Sequence[FilePart]
    owners: Rows
    joint_options: Collection[str]


def divider_of(source: Source) -> Callable[[Workspace], Division]:
    """The source's `_divide`, which it has if it reads several files."""
    divide: Callable[[Workspace], Division] | None = _built_in_method(source, "_divide")
    if divide is None:
        raise SourceError(
            f"per_file=True is for Images, Samples, HDF5, Records and NumPy, and not for "
            f"{type(source).__name__}. Materialize each file or store by itself, and join the "
            "caches with lazyds.concat."
        )
    return divide


def _built_in_method(source: Source, name: str) -> Any:
    return getattr(source, name, None) if type(source).__module__.startswith("lazyds.") else None
