"""Opening a million samples of three files each: for the first time, and again."""

import io
import os
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image

import lazyds
from benchmarks import harness
from benchmarks.harness import Figure, Target, number
from benchmarks.workloads import WrongDataError

SHARDS = 100
FIELDS = {"image": "*.jpg", "mask": "*.seg.png", "boxes": "*.npy"}


def write_shards(folder: Path, per_shard: int) -> str:
    """One WebDataset shard under many names, since opening does not depend on the values."""
    image, mask, boxes = io.BytesIO(), io.BytesIO(), [io.BytesIO() for _ in range(5)]
    Image.new("RGB", (8, 8)).save(image, "JPEG")
    Image.new("P", (8, 8)).save(mask, "PNG")
    for count, stream in enumerate(boxes):
        np.save(stream, np.ones((count, 4), np.float32))
    members = (
        (f"{n:06}.{suffix}", stream.getvalue())
        for n in range(per_shard)
        for suffix, stream in (("jpg", image), ("seg.png", mask), ("npy", boxes[n % 5]))
    )
    folder.mkdir(exist_ok=True)
    first = harness.write_tar(folder / "shard-000.tar", members)
    for shard in range(1, SHARDS):
        if not (path := folder / f"shard-{shard:03}.tar").exists():
            os.link(first, path)
    return str(folder / "shard-*.tar")


def open_and_read(shards: str, cache_dir: str, count: int) -> float:
    """The seconds that it takes to open the samples and read the last."""

    def last_sample() -> tuple[int, tuple[int, ...]]:
        source = lazyds.Samples(shards, FIELDS, kinds={"mask": "mask"})
        ds = lazyds.open(source, cache_dir=cache_dir)
        return ds.sizes["sample"], lazyds.sample(ds, count - 1)["boxes"].shape

    found, seconds = harness.timed(last_sample)
    if found != (count, (4, 4)):
        raise WrongDataError(f"the count and the last shape are {found}")
    return seconds


def main() -> None:
    args = harness.arguments(__doc__).parse_args()
    per_shard = 10 if args.quick else 10_000
    count = SHARDS * per_shard
    with harness.data_folder(args.data) as root, tempfile.TemporaryDirectory(dir=root) as cache:
        shards = write_shards(root / f"samples-{count}", per_shard)
        first, *later = (
            harness.in_subprocess(open_and_read, shards, cache, count)
            for _ in range(1 + args.rounds)
        )
    again = Figure([run.result for run in later])
    rows = [
        ["first", number(first.result), number(first.peak / 1e6)],
        ["again, in a new process", again, number(max(run.peak for run in later) / 1e6)],
    ]
    harness.print_table(f"{count:,} samples of three files", ["opening", "s", "peak MB"], rows)
    harness.print_targets([Target("Samples: seconds to reopen", again.median, 1, at_most=True)])


if __name__ == "__main__":
    main()
