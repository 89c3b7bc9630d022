"""`moments`: find a dataset's feature moments in the cache, or compute and store them."""

import itertools
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
import xarray as xr

from lazyds.cache.keys import derive, file_checksum, with_options
from lazyds.cache.lookup import CacheLookup
from lazyds.cache.read.finished_build import FinishedBuild
from lazyds.cache.recipe import Recipe
from lazyds.convert.dataset import from_dataset
from lazyds.digests import digest_json
from lazyds.errors import DatasetError, warn
from lazyds.fetch.workspace import Workspace, cache_location
from lazyds.fingerprint.foreign.inputs import ForeignInputs
from lazyds.fingerprint.hashing import Fingerprinter, UnidentifiedError
from lazyds.imaging.pictures import PictureReader
from lazyds.model.arrays import MemoryColumn
from lazyds.model.table import Field, Table
from lazyds.progress import printable, showing
from lazyds.progress import progress as reporting
from lazyds.statistics.results import Moments
from lazyds.statistics.sums import Floats, Scatter, score_sums
from lazyds.storage.remote import open_store
from lazyds.storage.urls import PathLike, StorageOptions

if TYPE_CHECKING:
    import torch

    from lazyds.statistics.networks import Extractor


# An update passes over the whole covariance, so features wait until there are this many rows.
_UPDATE_ROWS = 1024
_PROBE_ROWS = 4
# A share of the largest value. It lets through another machine's rounding, and little else.
_PROBE_TOLERANCE = 1e-4


def moments(
    ds: xr.Dataset,
    network: "Callable[[torch.Tensor], Any] | None" = None,
    *,
    weights: PathLike | None = None,
    key: str | None = None,
    size: int | None = None,
    mean: float | Sequence[float] = (0.485, 0.456, 0.406),
    std: float | Sequence[float] = (0.229, 0.224, 0.225),
    batch_size: int = 64,
    device: "str | torch.device | None" = None,
    cache_dir: PathLike | None = None,
    force: bool = False,
    version: str | int | None = None,
    storage_options: StorageOptions = None,
    progress: bool | None = None,
) -> Moments:
    """The mean and covariance of a network's features over a dataset's images, for FID.

    It takes one pass and constant memory, and the result is cached like other derived data.

    Args:
        ds: A dataset with encoded or uint8 images.
        network: Maps a float (batch, channel, y, x) tensor to features, or to (features, logits).
            The default is torchvision's pretrained Inception v3, as BigGAN uses it.
        weights: A file with a state dict for that Inception, in place of the download.
        key: The variable with the images, if it is not `image` or the only one.
        size: First crop each image to its central square and resize it, as `Images` does.
        mean: The network gets `(pixel / 255 - mean) / std`. The defaults are ImageNet's.
        std: See `mean`.
        batch_size: The most images that the network gets at once.
        device: Such as `"cuda"`. The default is where the network's weights are, or the CPU.
        cache_dir: As for `materialize`.
        force: Compute again even if the result is in the cache.
        version: Your own label for the network's code. lazyds then neither hashes functions nor
            recomputes a few samples on each hit. A module's weights are still part of the key.
        storage_options: Options for fsspec, such as credentials, if `cache_dir` is a URL.
        progress: Whether to report on long work. The default is yes, unless `LAZYDS_PROGRESS=0`.

    Examples:
        >>> import lazyds, numpy as np, xarray as xr
        >>> pixels = np.random.default_rng(0).integers(0, 256, (20, 3, 8, 8), "uint8")
        >>> ds = xr.Dataset({"image": (("sample", "channel", "y", "x"), pixels)})
        >>> colours = lazyds.moments(ds, lambda images: images.mean(dim=(2, 3)))
        >>> colours.count, colours.mu.shape, colours.sigma.shape
        (20, (3,), (3, 3))
    """
    try:
        from lazyds.statistics.networks import Inception, extracting
        from lazyds.torch.augment.steps import Normalize
    except ModuleNotFoundError as error:
        raise ImportError("moments needs torch: install lazyds's 'moments' extra.") from error
    if network is not None and not callable(network):
        raise TypeError(f"network must be callable, not {network!r}. A file goes in weights=.")
    if network is not None and weights is not None:
        raise ValueError(
            "weights= is only for the default Inception. Leave it out, and load the weights into "
            "your network before the call."
        )
    if not (isinstance(batch_size, int | np.integer) and batch_size > 0):
        raise ValueError(f"batch_size must be a positive whole number, not {batch_size!r}.")
    pictures, scaling = PictureReader(from_dataset(ds), key, size), Normalize(mean, std)
    if len(pictures) < 2:
        raise DatasetError(f"A covariance takes at least 2 images, but there are {len(pictures)}.")
    workspace = Workspace(cache_dir, storage_options=storage_options)
    root = open_store(cache_location(cache_dir), storage_options)
    network = Inception(weights) if network is None else network
    with showing(progress), extracting(network, scaling, device) as extractor:
        recipe, digest, foreign = _recipe(pictures, extractor, workspace, version)

        def compute() -> Moments:
            result = _one_pass(pictures, extractor, batch_size)
            return replace(result, sources=recipe.sources, network=digest)

        if not recipe.key_parts:
            return compute()
        probe = _probe(pictures, extractor) if version is None else np.zeros(1)
        lookup = CacheLookup(
            root, recipe, force, lambda stored: _agrees(stored, probe), foreign=foreign
        )
        try:
            return _from_stored(lookup.obtain(lambda: _to_table(compute(), probe)), recipe)
        except UnidentifiedError as problem:
            _warn_uncached(problem)
            return replace(compute(), sources=[])


def _warn_uncached(problem: UnidentifiedError) -> None:
    warn(
        f"These moments involve {problem}, which lazyds cannot identify, so they are not "
        f"cached. {problem.remedy}"
    )


def _recipe(
    pictures: PictureReader, extractor: "Extractor", workspace: Workspace, version: str | int | None
) -> tuple[Recipe, str | None, ForeignInputs | None]:
    """The recipe, the network's digest and any foreign files. No key gives empty `key_parts`."""
    from lazyds.statistics.networks import weights_of

    images = replace(pictures.table.only([pictures.key]), attrs={})
    derived = derive(images, workspace, versioned=version is not None)
    printer = Fingerprinter(lambda p: file_checksum(workspace, p), versioned=version is not None)
    problem, code, state = derived.unidentified, None, weights_of(extractor.network)
    try:
        code = printer.of(extractor.network)
    except UnidentifiedError as error:
        problem = error
    scaling = [np.ravel(each).tolist() for each in (extractor.scaling.mean, extractor.scaling.std)]
    # Weights identify a network on any machine, while the hash of its code varies with versions.
    identity = printer.of(state) if state else code if version is None else None
    digest = digest_json([identity, scaling]) if identity else None
    name = derived.recipe.name.removesuffix("_derived") + "_moments"
    recipe = replace(derived.recipe, name=name)
    if problem:
        _warn_uncached(problem)
        return replace(recipe, key_parts={}), digest, None
    options = {
        "moments": identity,
        "scaling": scaling,
        "code": code,
        "size": pictures.size and int(pictures.size),
        "version": None if version is None else str(version),
    }
    if lineage := recipe.lineage:
        steps = {pictures.key: [*lineage["operations"][pictures.key], "moments"]}
        recipe = replace(recipe, lineage=lineage | {"operations": steps})
    return with_options(recipe, options), digest, derived.foreign


def _probe(pictures: PictureReader, extractor: "Extractor") -> Floats:
    """The outputs for a few images, which show edits to code that the key does not cover."""
    rows = np.unique(np.linspace(0, len(pictures) - 1, _PROBE_ROWS).astype(np.int64))
    outputs = [output for picture in pictures.take(rows) for output in extractor([picture])]
    return np.concatenate([each.ravel() for each in outputs if each is not None])


def _one_pass(pictures: PictureReader, extractor: "Extractor", batch_size: int) -> Moments:
    from lazyds.statistics.networks import different_widths

    count = len(pictures)
    total, sums, waiting, widths = None, None, [], set()
    with (
        reporting("Moments", count, unit=" images") as advance,
        closing(pictures.every()) as stream,
    ):
        for start in range(0, count, batch_size):
            features, logits = extractor(list(itertools.islice(stream, batch_size)))
            rows = np.arange(start, start + len(features))
            widths.add((features.shape[1], None if logits is None else logits.shape[1]))
            if len(widths) > 1:
                raise different_widths()
            finite = np.isfinite(features).all(axis=1)
            if logits is not None:
                # A logit of minus infinity is a probability of zero.
                finite &= np.isfinite(logits.max(axis=1))
            if not finite.all():
                raise DatasetError(
                    f"The network gave NaN or infinity for "
                    f"{printable(pictures.name(int(rows[~finite][0])))}. Check its weights, and "
                    "run it in float32."
                )
            if logits is not None:
                sums = score_sums(logits, rows, count) + (0 if sums is None else sums)
            waiting.append(features)
            if len(waiting) * batch_size >= _UPDATE_ROWS or start + batch_size >= count:
                some, waiting = Scatter.of(np.concatenate(waiting)), []
                total = total + some if total else some
            advance(len(rows))
    assert total is not None
    return Moments(total.mean, total.products / (count - 1), count, score_sums=sums)


def _agrees(stored: FinishedBuild, probe: Floats) -> bool:
    column = stored.column("probe")
    before = column.load()
    column.release()
    tolerance = _PROBE_TOLERANCE * np.abs(before).max(where=np.isfinite(before), initial=0)
    return before.shape == probe.shape and np.allclose(probe, before, rtol=0, atol=tolerance)


def _to_table(result: Moments, probe: Floats) -> Table:
    fields = {
        "mu": Field(("feature",), MemoryColumn(result.mu)),
        "sigma": Field(("feature", "other_feature"), MemoryColumn(result.sigma)),
        "probe": Field(("probe_value",), MemoryColumn(probe)),
    }
    if result.score_sums is not None:
        fields["score_sums"] = Field(("cut", "part", "sum"), MemoryColumn(result.score_sums))
    return Table(fields, attrs={"count": result.count, "network": result.network})


def _from_stored(stored: FinishedBuild, recipe: Recipe) -> Moments:
    table = stored.table()
    arrays = {name: field.column.load() for name, field in table.fields.items()}
    table.release()
    count, network, sums = table.attrs["count"], table.attrs["network"], arrays.get("score_sums")
    return Moments(arrays["mu"], arrays["sigma"], count, recipe.sources, network, sums)
