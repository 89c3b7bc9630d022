"""Scanning, reopening and caching a tar of images, against timm and torchvision."""

import io
import itertools
import tarfile
import tempfile
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import psutil
from PIL import Image

import lazyds
from benchmarks import harness
from benchmarks.harness import Target, number

SIZE = 128
MB = 1e6


def fresh(root: Path, work: Callable[[Path], object]) -> float:
    """The seconds that `work` takes in an empty folder."""
    with tempfile.TemporaryDirectory(dir=root) as folder:
        return harness.seconds(partial(work, Path(folder)))


def bytes_under(path: Path) -> int:
    return sum(each.stat().st_size for each in harness.files_under(path))


def small_tar(root: Path, count: int) -> Path:
    """A tar of 16-pixel JPEGs, with names like ImageNet's and out of order as there."""
    path = root / f"small-{count}.tar"
    if not path.exists():
        stream = io.BytesIO()
        Image.radial_gradient("L").resize((16, 16)).save(stream, "JPEG")
        data = stream.getvalue()
        partial_path = path.with_suffix(".partial")
        # `TarFile` would keep an object for each member.
        with partial_path.open("wb") as file:
            for row in range(count):
                synset = f"n{1440764 + row * 1000 // count:08}"
                member = tarfile.TarInfo(f"{synset}/{synset}_{row * 7919 % 100003}.JPEG")
                member.size = len(data)
                file.write(member.tobuf(tarfile.GNU_FORMAT) + data + bytes(-len(data) % 512))
            file.write(bytes(1024))
        partial_path.replace(path)
    harness.read_through(path)
    return path


def open_tar(path: Path, cache_dir: Path) -> Any:
    return lazyds.open(lazyds.Images(path), cache_dir=cache_dir)


def build(path: Path, size: int | None, cache_dir: Path) -> Any:
    return lazyds.materialize(lazyds.Images(path, size=size), cache_dir=cache_dir)


def scanning(root: Path, tars: dict[str, Path], rounds: int) -> list[Target]:
    from timm.data.readers.reader_image_in_tar import ReaderImageInTar

    rows, targets = [], []
    for name, path in tars.items():
        ours, theirs = open_tar(path, root / "check"), ReaderImageInTar(str(path))
        assert ours["name"].values.tolist() == [sample[0].name for sample in theirs.samples]
        assert np.array_equal(ours["label"], theirs.targets)
        contenders: dict[str, Callable[[], float]] = {
            "lazyds": partial(fresh, root, partial(open_tar, path)),
            "timm": partial(harness.seconds, partial(ReaderImageInTar, str(path))),
        }
        took = harness.in_turn(contenders, rounds)
        ratio = took["timm"].median / took["lazyds"].median
        rows.append([name, number(len(theirs)), took["lazyds"], took["timm"], number(ratio)])
        targets.append(Target(f"first scan of {name}, times timm's rate", ratio, 1.5))
    harness.print_table("First scan", ["tar", "members", "lazyds s", "timm s", "ratio"], rows)
    return targets


def centre_square(image: Image.Image) -> Image.Image:
    from torchvision.transforms import functional

    return functional.center_crop(image, min(image.size))


def to_hdf5(images: Path, folder: Path) -> Path:
    """What people do today: decode in a `DataLoader` on all cores, and write the batches."""
    from torch.utils.data import DataLoader
    from torchvision import datasets, transforms

    steps = [centre_square, transforms.Resize(SIZE), transforms.PILToTensor()]
    dataset = datasets.ImageFolder(images, transforms.Compose(steps))
    with h5py.File(folder / "images.hdf5", "w") as file:
        pixels = file.create_dataset("imgs", (len(dataset), 3, SIZE, SIZE), np.uint8)
        labels = file.create_dataset("labels", (len(dataset),), np.int64)
        loader = DataLoader(dataset, batch_size=64, num_workers=harness.cores())
        for start, (image, label) in zip(itertools.count(0, 64), loader):
            pixels[start : start + 64], labels[start : start + 64] = image.numpy(), label.numpy()
    return folder / "images.hdf5"


def building(root: Path, path: Path, rounds: int) -> list[Target]:
    images = root / "extracted"
    with tarfile.open(path) as tar:
        tar.extractall(images, filter="data")
    with h5py.File(to_hdf5(images, root)) as file:
        cached = build(path, SIZE, root / "check")
        assert np.array_equal(cached["image"], file["imgs"][:])
        assert np.array_equal(cached["label"], file["labels"][:])
    contenders: dict[str, Callable[[], float]] = {
        "lazyds (scans, hashes and syncs too)": partial(fresh, root, partial(build, path, SIZE)),
        "torchvision to HDF5, from extracted files": partial(fresh, root, partial(to_hdf5, images)),
    }
    took = harness.in_turn(contenders, rounds)
    rows = [
        [name, each, number(cached.sizes["sample"] / each.median)] for name, each in took.items()
    ]
    harness.print_table(f"Building a {SIZE}-pixel cache", ["writer", "s", "images/s"], rows)
    ours, theirs = (each.median for each in took.values())
    stored = bytes_under(Path(build(path, None, root / "check").encoding["source"]))
    return [
        Target(f"{SIZE}-pixel build, times torchvision's rate", theirs / ours, 1),
        Target(
            "cache of original files, % above their size",
            100 * stored / bytes_under(images) - 100,
            5,
            True,
        ),
    ]


def private_memory(items: Sequence[object]) -> int:
    """As a `collate_fn`: the memory of the worker that has just read these, less mapped files."""
    return harness.own_memory(psutil.Process())


def worker_memory(path: Path, cache_dir: Path) -> int:
    """The most that a worker holds while it reads all over the index."""
    from torch.utils.data import DataLoader

    from lazyds.torch import MapDataset

    dataset = MapDataset(open_tar(path, cache_dir), decode=None)
    rows = np.random.default_rng(0).integers(0, len(dataset), 20_000).tolist()
    # A spawned worker has only what it was sent and what it loads, so any copy shows.
    options: dict[str, Any] = {"num_workers": 1, "multiprocessing_context": "spawn"}
    return int(max(DataLoader(dataset, 256, sampler=rows, collate_fn=private_memory, **options)))


def first_scan(path: Path, cache_dir: Path) -> None:
    open_tar(path, cache_dir)


def full_build(path: Path, size: int | None, cache_dir: Path) -> None:
    build(path, size, cache_dir)


def measure(root: Path, path: Path, builds: bool) -> dict[str, float]:
    with tempfile.TemporaryDirectory(dir=root) as name:
        folder = Path(name)
        scan = harness.in_subprocess(first_scan, path, folder)
        found = {
            "scan, s": scan.seconds,
            "scan, peak MB": scan.peak / MB,
            "reopen, s": harness.in_subprocess(first_scan, path, folder).seconds,
            "index, MB": bytes_under(folder) / MB,
            "worker, private MB": worker_memory(path, folder) / MB,
        }
        for what, size in {"files": None, "16 pixels": 16}.items() if builds else ():
            run = harness.in_subprocess(full_build, path, size, folder)
            found[f"build of {what}, s"] = run.seconds
            found[f"build of {what}, peak MB"] = run.peak / MB
    return found


def scaling(root: Path, tars: dict[int, Path], builds: bool) -> list[Target]:
    small, large = (measure(root, path, builds) for path in tars.values())
    rows = [[key, *map(number, (small[key], large[key], large[key] / small[key]))] for key in small]
    harness.print_table("Small images", ["", *map(number, tars), "ratio"], rows)
    at = f"at {max(tars):,} members"
    growth = {key: large[key] / small[key] for key in small}
    return [
        Target(f"reopening {at}, s", large["reopen, s"], 1, True),
        Target(f"index {at}, MB", large["index, MB"], 200, True),
        Target(
            "a worker's memory, ten times the members",
            growth["worker, private MB"],
            harness.FLAT,
            True,
        ),
        *(
            Target(
                f"{key}, ten times the members",
                ratio,
                10 if key.endswith(", s") else harness.FLAT,
                True,
            )
            for key, ratio in growth.items()
            if key.startswith("build") or key == "scan, s"
        ),
    ]


def main() -> None:
    parser = harness.arguments(__doc__)
    parser.add_argument(
        "--scale", action="store_true", help="130,000 against 1.3 million images, builds included"
    )
    args = parser.parse_args()
    rounds = 1 if args.quick else args.rounds
    most = 3_000 if args.quick else 1_300_000 if args.scale else 100_000
    with harness.data_folder(args.data) as data, tempfile.TemporaryDirectory(dir=data) as scratch:
        root, targets = Path(scratch), []
        small = {count: small_tar(data, count) for count in (most // 10, most)}
        if not args.scale:
            count = 100 if args.quick else 3_000
            photos = harness.photographs(args.photos)
            path = harness.photo_tar(data / f"images-{count}.tar", photos, count)
            harness.read_through(path)
            targets += scanning(root, {"photographs": path, "small images": small[most]}, rounds)
            targets += building(root, path, rounds)
        targets += scaling(root, small, builds=args.scale)
    harness.print_targets(targets)


if __name__ == "__main__":
    main()
