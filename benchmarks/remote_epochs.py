"""One reader of `benchmarks.remote`, in a process of its own that may hold another lazyds.

It reads an epoch for each line on its input, and answers with the seconds and the rows' ids. It
imports nothing from `benchmarks`, which needs today's lazyds.
"""

import json
import os
import sys
import tempfile
import time
from collections.abc import Iterator
from typing import Any

import numpy as np


def lazyds_batches(url: str, scratch: str, batch: int, budget: int, shuffle: Any) -> Iterator[Any]:
    import lazyds
    from lazyds.torch import StreamDataset

    with lazyds.open(url, cache_dir=scratch) as ds:
        yield from StreamDataset(ds, batch, shuffle=shuffle, memory_budget=budget)


def litdata_batches(
    url: str, scratch: str, batch: int, endpoint: str, workers: int, ahead: int
) -> Iterator[Any]:
    """litdata reads no plain HTTP, so it takes the server for S3, whose GET is the same."""
    import litdata

    # It has no option for an endpoint without TLS.
    litdata.streaming.downloader._OBSTORE_CLIENT_OPTIONS["allow_http"] = True
    dataset = litdata.StreamingDataset(
        url,
        scratch,
        shuffle=True,
        storage_options={"endpoint_url": endpoint},
        max_pre_download=ahead,
    )
    yield from litdata.StreamingDataLoader(dataset, batch_size=batch, num_workers=workers)


def checked_ids(batches: Iterator[Any]) -> list[int]:
    """As `benchmarks.synthetic.consume`."""
    ids = []
    for batch in batches:
        stamps = np.ascontiguousarray(np.asarray(batch["value"])[:, :8]).view(np.int64)[:, 0]
        assert np.array_equal(stamps, batch["label"]), "values do not belong to their labels"
        ids += stamps.tolist()
    return ids


def main() -> None:
    # litdata must ask no other host, for credentials or for its newest version.
    os.environ.update(
        AWS_ACCESS_KEY_ID="none",
        AWS_SECRET_ACCESS_KEY="none",
        AWS_DEFAULT_REGION="us-east-1",
        AWS_EC2_METADATA_DISABLED="true",
        LITDATA_DISABLE_VERSION_CHECK="1",
    )
    library, answers = sys.argv[1], sys.stdout
    sys.stdout = sys.stderr
    __import__("lazyds.torch" if library == "lazyds" else library)
    batches = {"lazyds": lazyds_batches, "litdata": litdata_batches}[library]
    for line in sys.stdin:
        # Empty each time, so that every epoch comes from the server.
        with tempfile.TemporaryDirectory() as scratch:
            began = time.perf_counter()
            ids = checked_ids(batches(scratch=scratch, **json.loads(line)))
            seconds = time.perf_counter() - began
        print(json.dumps([seconds, ids]), file=answers, flush=True)


if __name__ == "__main__":
    main()
