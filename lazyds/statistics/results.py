"""`Moments`, their file, and the distance between two of them."""

import io
import json
import os
import zipfile
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from lazyds.digests import digest_json
from lazyds.errors import DatasetError, SourceError
from lazyds.statistics.sums import PARTS, Floats, Scatter, scores
from lazyds.storage.local import LocalFile
from lazyds.storage.store import LocalStore, write
from lazyds.storage.urls import PathLike, as_location, is_url


@dataclass(frozen=True, eq=False, repr=False)
class Moments:
    """The mean and covariance of a network's features over some images. `a + b` merges two.

    Attributes:
        mu: The mean, in float64.
        sigma: The covariance, with divisor `count - 1`.
        count: How many images. BigGAN's own files do not say.
        sources: The `name`, `size` and `checksum` of each file that the images came from.
        network: A digest of the network and its input scaling, where that is known.
        score_sums: What `inception_score` needs, if the network gave logits.

    Examples:
        >>> import lazyds, numpy as np
        >>> first = lazyds.Moments(np.array([0.0]), np.eye(1), count=10)
        >>> second = lazyds.Moments(np.array([4.0]), np.eye(1), count=30)
        >>> both = first + second
        >>> both.count, both.mu.tolist()
        (40, [3.0])
    """

    mu: Floats
    sigma: Floats
    count: int | None = None
    sources: list[dict[str, Any]] = field(default_factory=list)
    network: str | None = None
    score_sums: Floats | None = None

    def __repr__(self) -> str:
        images = "" if self.count is None else f" over {self.count:,} images"
        return f"<Moments of {len(self.mu):,} features{images}>"

    def inception_score(self, *, consecutive: bool = False) -> tuple[float, float]:
        """The mean and the population deviation of the score over ten parts of the images.

        Args:
            consecutive: Cut the images into stretches and drop the remainder, as BigGAN does.
                Images in class order then score too low. By default every part is mixed.
        """
        if self.score_sums is None:
            raise DatasetError(
                "These moments have no class probabilities to score. Compute them with a network "
                "that returns (features, logits), as the default one does."
            )
        if consecutive and len(self.score_sums) < 2:
            raise DatasetError(
                "Merged moments have no consecutive parts. Leave out consecutive=, or compute "
                "the moments in one call."
            )
        sums = self.score_sums[int(consecutive)]
        if not sums[:, 0].all():
            raise DatasetError(
                f"{self.count} images leave some of the score's {PARTS} parts empty. Use more."
            )
        parts = scores(sums)
        return float(parts.mean()), float(parts.std())

    def __add__(self, other: "Moments") -> "Moments":
        if not isinstance(other, Moments):
            return NotImplemented
        if self.count is None or other.count is None:
            raise DatasetError(
                "Moments that do not say how many images they cover cannot be merged. Compute "
                "them with lazyds.moments."
            )
        if from_different_networks(self, other):
            raise DatasetError("Moments from different networks cannot be merged. Use one for all.")
        first = Scatter(self.count, self.mu, self.sigma * (self.count - 1))
        both = first + Scatter(other.count, other.mu, other.sigma * (other.count - 1))
        sums = None
        if self.score_sums is not None and other.score_sums is not None:
            sums = self.score_sums[:1] + other.score_sums[:1]
        sources = list({digest_json(each): each for each in self.sources + other.sources}.values())
        sigma = both.products / (both.count - 1)
        return Moments(both.mean, sigma, both.count, sources, self.network or other.network, sums)

    def save(self, path: PathLike) -> None:
        """Write the `.npz` that BigGAN reads. The file appears whole, or not at all.

        Beside `mu` and `sigma` it holds `checksum`, with one entry for each source file.
        """
        folder, name = os.path.split(npz_path(path))
        about = {"count": self.count, "sources": self.sources, "network": self.network}
        arrays: dict[str, Any] = {
            "mu": self.mu.astype(np.float32),
            "sigma": self.sigma,
            "checksum": np.array([each["checksum"] for each in self.sources], str),
            "mu_float64": self.mu,
            "lazyds": json.dumps(about),
        }
        if self.score_sums is not None:
            arrays["score_sums"] = self.score_sums
        np.savez(content := io.BytesIO(), **arrays)
        write(LocalStore(folder), name, content.getvalue())

    @classmethod
    def load(cls, path: PathLike) -> "Moments":
        """Read what `save` wrote, or any `.npz` with `mu` and `sigma`, such as BigGAN's."""
        file = LocalFile.at(npz_path(path))
        with file.open() as handle:
            try:
                with np.lib.npyio.NpzFile(handle, allow_pickle=False) as arrays:
                    mu = arrays["mu_float64" if "mu_float64" in arrays else "mu"].astype(np.float64)
                    sigma, sums = arrays["sigma"].astype(np.float64), arrays.get("score_sums")
                    about = json.loads(str(arrays.get("lazyds", "{}")))
                if mu.ndim != 1 or sigma.shape != mu.shape * 2:
                    raise ValueError(f"mu has shape {mu.shape} and sigma {sigma.shape}")
                if not (np.isfinite(mu).all() and np.isfinite(sigma).all()):
                    raise ValueError("some values are NaN or infinite")
            except (ValueError, KeyError, EOFError, zipfile.BadZipFile) as error:
                raise SourceError(
                    f"{file.label} holds no moments: {error}. Name an .npz file with mu and "
                    "sigma, or compute them again."
                ) from error
        count, sources = about.get("count"), about.get("sources", [])
        return cls(mu, sigma, count, sources, about.get("network"), sums)


def npz_path(path: PathLike) -> str:
    """A moments file's absolute path. The suffix keeps a slip from overwriting a dataset."""
    location = as_location(path)
    if is_url(location) or not location.lower().endswith(".npz"):
        raise ValueError("Moments are kept in a local file whose name ends in .npz.")
    return location


def from_different_networks(a: Moments, b: Moments) -> bool:
    """Whether two results are known to come from different networks. Other sizes are an error."""
    if a.mu.shape != b.mu.shape:
        raise DatasetError(
            f"The moments are of {len(a.mu)} and of {len(b.mu)} features. Compute both with the "
            "same network."
        )
    return bool(a.network and b.network and a.network != b.network)
