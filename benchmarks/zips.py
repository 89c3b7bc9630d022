"""Scanning and reading a zip of photographs, against a tar of the same files."""

import tarfile
import zipfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

import lazyds
from benchmarks import harness
from benchmarks.harness import Target, number
from benchmarks.images import fresh, open_tar, small_tar
from lazyds.torch import MapDataset

BATCH = 64


def zip_of(tar: Path, method: int) -> Path:
    path = tar.with_suffix(f".{method}.zip")
    if not path.exists():
        partial_path = path.with_suffix(".partial")
        with tarfile.open(tar) as source, zipfile.ZipFile(partial_path, "w", method) as archive:
            for member in source:
                archive.writestr(member.name, source.extractfile(member).read(), compresslevel=1)
        partial_path.replace(path)
    harness.read_through(path)
    return path


def epoch(dataset: MapDataset, count: int) -> None:
    rows = np.random.default_rng(0).permutation(len(dataset))[:count]
    for start in range(0, len(rows), BATCH):
        dataset.__getitems__(rows[start : start + BATCH].tolist())


def reading(root: Path, path: Path, count: int, **options: object) -> Callable[[], float]:
    dataset = MapDataset(open_tar(path, root / "cache"), **options)
    epoch(dataset, BATCH)
    return partial(harness.seconds, partial(epoch, dataset, count))


def main() -> None:
    args = harness.arguments(__doc__).parse_args()
    count, small = (128, 1000) if args.quick else (3000, 50_000)
    with harness.data_folder(args.data) as root:
        photos = harness.photo_tar(
            root / f"photos-{count}.tar", harness.photographs(args.photos), count
        )
        tiny = small_tar(root, small)
        harness.read_through(photos)

        def scanning(path: Path) -> Callable[[], float]:
            return partial(fresh, root, partial(open_tar, path))

        works = {
            f"first scan of {small:,} small files": (tiny, scanning),
            f"first scan of {count:,} photographs": (photos, scanning),
            "shuffled small files": (tiny, lambda path: reading(root, path, small, decode=None)),
            "shuffled photographs": (photos, lambda path: reading(root, path, count, decode=None)),
            "the same, decoded": (photos, lambda path: reading(root, path, count // 20)),
        }
        rows, targets = [], []
        for work, (tar, measure) in works.items():
            paths = {
                "tar": tar,
                "stored": zip_of(tar, zipfile.ZIP_STORED),
                "deflated": zip_of(tar, zipfile.ZIP_DEFLATED),
            }
            sums = {
                int(lazyds.open(path, cache_dir=root / "cache")["image"][: 1 << 24].sum())
                for path in paths.values()
            }
            assert len(sums) == 1
            took = harness.in_turn(
                {name: measure(path) for name, path in paths.items()}, args.rounds
            )
            ratios = [took[name].median / took["tar"].median for name in ("stored", "deflated")]
            rows.append([work, *took.values(), *map(number, ratios)])
            targets.append(
                Target(f"{work}: stored zip, times the tar's time", ratios[0], 1.2, True)
            )
        header = ["work", "tar s", "stored s", "deflated s", "stored ÷ tar", "deflated ÷ tar"]
        harness.print_table("Zips", header, rows)
        harness.print_targets(targets)


if __name__ == "__main__":
    main()
