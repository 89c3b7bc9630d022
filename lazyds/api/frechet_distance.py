"""`frechet_distance`: how far apart two sets of moments are."""

import numpy as np

from lazyds.errors import warn
from lazyds.statistics.results import Moments, from_different_networks
from lazyds.statistics.sums import Floats
from lazyds.storage.urls import PathLike


def frechet_distance(a: Moments | PathLike, b: Moments | PathLike) -> float:
    """The Fréchet distance between two sets of moments. With Inception's, this is the FID.

    Args:
        a: What `lazyds.moments` returned, or the path of an `.npz` file with `mu` and `sigma`.
        b: The other set, in either form. The order of the two does not matter.

    Examples:
        >>> import lazyds, numpy as np
        >>> real = lazyds.Moments(np.array([0.0, 0.0]), np.eye(2))
        >>> generated = lazyds.Moments(np.array([3.0, 4.0]), np.eye(2))
        >>> round(lazyds.frechet_distance(real, generated), 3)
        25.0
    """
    a, b = (each if isinstance(each, Moments) else Moments.load(each) for each in (a, b))
    if from_different_networks(a, b):
        warn(
            "These moments come from different networks, weights or input scalings, so their "
            "distance may mean nothing. Compute both with the same ones."
        )
    # The trace of the root of `sigma_a @ sigma_b` is the sum of these singular values. Unlike a
    # matrix root, they stay real and exact with fewer images than features.
    overlap = np.linalg.svd(_factor(a.sigma).T @ _factor(b.sigma), compute_uv=False).sum()
    spread = a.sigma.trace() + b.sigma.trace() - 2 * overlap
    return float(np.square(a.mu - b.mu).sum() + max(spread, 0.0))


def _factor(sigma: Floats) -> Floats:
    """A matrix that gives `sigma` when multiplied by its transpose."""
    values, vectors = np.linalg.eigh(sigma)
    # Where an eigenvalue is only rounding error, its root would be large enough to matter.
    kept = values > values[-1] * len(values) * np.finfo(np.float64).eps
    factor: Floats = vectors[:, kept] * np.sqrt(values[kept])
    return factor
