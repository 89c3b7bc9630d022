"""One timed epoch of insitubatch for each line of input. `zarr_in_place` runs this file.

insitubatch needs Python 3.12, so it has an environment of its own, and imports nothing of ours.
"""

import sys
import time
from pathlib import Path

from insitubatch import InSituDataset, obstore_store, open_geometries, split_by_chunk


def epoch_rate(path: Path, batch: int, block_chunks: int) -> float:
    """Samples per second. The dataset is new, since one keeps decoded chunks between epochs."""
    store = obstore_store(path.as_uri())
    geometries = open_geometries(store)
    first = next(iter(geometries.values()))
    manifest = split_by_chunk(first, fractions=(1.0, 0.0, 0.0))
    ds = InSituDataset(store, manifest, geometries, batch_size=batch, block_chunks=block_chunks)
    start = time.perf_counter()
    seen = [row for each in ds.train for row in each.sample_indices.tolist()]
    elapsed = time.perf_counter() - start
    if sorted(seen) != list(range(first.n_samples)):
        raise SystemExit("insitubatch did not give each sample once.")
    return len(seen) / elapsed


if __name__ == "__main__":
    for line in sys.stdin:
        print(epoch_rate(Path(sys.argv[1]), int(sys.argv[2]), int(line)), flush=True)
