"""`verify`: reread a whole cache against its checksums."""

import json
import os
from collections.abc import Callable

import xarray as xr

from lazyds.api.open import find_build
from lazyds.cache.format.metadata import METADATA
from lazyds.cache.read.finished_build import FinishedBuild
from lazyds.cache.write.scheduling import run
from lazyds.cache.write.tasks import audit
from lazyds.errors import CacheError
from lazyds.progress import progress as reporting
from lazyds.progress import showing
from lazyds.storage.urls import PathLike, StorageOptions, as_location, redact

# Shards are checked in rounds, so that progress shows under any scheduler.
_ROUND = 64


def verify(
    cache: xr.Dataset | PathLike,
    *,
    storage_options: StorageOptions = None,
    progress: bool | None = None,
) -> None:
    """Read every byte of a cache again, and compare it with the stored checksums.

    Args:
        cache: What `materialize` returned, or the cache's path or URL.
        storage_options: Options for fsspec, such as credentials. They apply to URLs.
        progress: Whether to report on long work. The default is yes, unless `LAZYDS_PROGRESS=0`.

    Raises:
        CacheError: The cache is damaged. The message names each missing or damaged file.

    Examples:
        >>> import lazyds, xarray as xr
        >>> cached = lazyds.materialize(xr.Dataset({"x": ("sample", [1, 2, 3])}))
        >>> lazyds.verify(cached)  # it raises if anything is wrong
    """
    stored = build_of(cache, storage_options)
    with showing(progress):
        problems = find_damage(stored)
    if problems:
        raise damage_error(stored, problems)


def damage_error(stored: FinishedBuild, problems: dict[str, str]) -> CacheError:
    lines = "".join(f"\n  {name}: {cause}" for name, cause in problems.items())
    return CacheError(
        f"The cache {stored.store.location} is damaged:{lines}\nBuild it again with "
        "materialize(..., force=True), or copy it again."
    )


def build_of(cache: xr.Dataset | PathLike, options: StorageOptions = None) -> FinishedBuild:
    """The build that a path names, or that a dataset was opened from."""
    path = cache.encoding.get("source") if isinstance(cache, xr.Dataset) else cache
    path = path if isinstance(path, str | os.PathLike) else None
    stored = find_build(path, options) if path else None
    if stored is None:
        what = redact(as_location(path)) if path else f"This {type(cache).__name__}"
        raise CacheError(
            f"{what} is not a lazyds cache. Give what materialize returned, or a path that "
            "`lazyds ls` shows."
        )
    return stored


def find_damage(stored: FinishedBuild) -> dict[str, str]:
    """What is wrong with each bad file, by its name. A part's file goes by its whole path."""
    with reporting("Verifying", stored.nbytes) as advance:
        problems = _damage_in(stored, advance)
        for part in stored.parts:
            found = _damage_in(part, advance).items()
            problems |= {f"{part.store.location}/{name}": cause for name, cause in found}
    return problems


def _damage_in(stored: FinishedBuild, advance: Callable[[int], object]) -> dict[str, str]:
    problems = {}
    for name, node in stored.nodes.items():
        try:
            intact = json.loads(stored.store.read(f"{name}/{METADATA}")) == node
        except (FileNotFoundError, ValueError):
            intact = False
        if not intact:
            problems[f"{name}/{METADATA}"] = "it differs from the consolidated metadata"
    shards = [(name, n) for name, layout in stored.layouts.items() for n in range(layout.shards)]
    for start in range(0, len(shards), _ROUND):
        batch = shards[start : start + _ROUND]
        calls = (
            (
                audit,
                stored.store.child(name),
                stored.layouts[name],
                n,
                stored.shard_infos[name][n],
            )
            for name, n in batch
        )
        for (name, n), verdict in zip(batch, run("audit-shard", calls), strict=True):
            if isinstance(verdict, str):
                problems[f"{name}/{stored.layouts[name].file_name(n)}"] = verdict
            advance(stored.shard_infos[name][n].size)
    return problems
