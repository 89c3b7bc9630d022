"""Running sums in float64. They have a fixed size, and those of two shards add up."""

from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from lazyds.model.draws import draw, seed_of
from lazyds.model.runs import Rows

Floats: TypeAlias = NDArray[np.float64]
# BigGAN's number of parts for the Inception score.
PARTS = 10


@dataclass(frozen=True)
class Scatter:
    """The count and mean of some vectors, and the sum of their outer products about that mean.

    Sums about zero would lose every digit when the mean is large beside the spread.
    """

    count: int
    mean: Floats
    products: Floats

    @classmethod
    def of(cls, vectors: NDArray[Any]) -> "Scatter":
        """The sums of the rows of a matrix."""
        centred = vectors.astype(np.float64)
        mean = centred.mean(axis=0)
        centred -= mean
        return cls(len(centred), mean, centred.T @ centred)

    def __add__(self, other: "Scatter") -> "Scatter":
        count, shift = self.count + other.count, other.mean - self.mean
        products = np.outer(shift, shift) * (self.count * other.count / count)
        products += self.products
        products += other.products
        return Scatter(count, self.mean + shift * (other.count / count), products)


def score_sums(logits: NDArray[Any], rows: Rows, total: int) -> Floats:
    """What some of `total` samples add to the Inception score, as (cut, part, sum).

    The first cut is the mixed one, and the second BigGAN's. The sums are the count, that of
    `p log p` over all classes, and then that of `p` for each class.
    """
    shifted = logits.astype(np.float64) - logits.max(axis=1, keepdims=True)
    p = np.exp(shifted)
    p /= p.sum(axis=1, keepdims=True)
    terms = np.column_stack([np.ones(len(p)), _negative_entropy(p), p])
    # Each ten rows are dealt to the ten parts from a random start. Dealing them in turn would
    # give a part one class, if a generator had gone through ten classes in turn.
    start = draw(seed_of("inception score"), rows // PARTS) % np.uint64(PARTS)
    mixed = (rows + start.astype(np.int64)) % PARTS
    consecutive = rows // max(1, total // PARTS)
    members = np.stack([mixed, consecutive])[:, None] == np.arange(PARTS)[:, None]
    sums: Floats = members.astype(np.float64) @ terms
    return sums


def scores(sums: Floats) -> Floats:
    """Each part's score. The mean divergence from the mean is a difference of two entropies."""
    means = sums[:, 1:] / sums[:, :1]
    return np.exp(means[:, 0] - _negative_entropy(means[:, 1:]))


def _negative_entropy(p: Floats) -> Floats:
    """The sum of `p log p` for each row, in which a zero counts as zero."""
    total: Floats = (p * np.log(np.where(p > 0, p, 1))).sum(axis=1)
    return total
