"""Data that grows: what an eleventh file costs, and how fast many joined caches stream."""

import functools
import tempfile
import time
from pathlib import Path

import h5py
import numpy as np

import lazyds
from benchmarks import harness
from benchmarks.harness import Figure, Target, number, print_table
from benchmarks.workloads import WrongDataError

CACHES, ROW_BYTES, BATCH = 50, 3072, 256


def write_rows(folder, rows):
    """Files whose row `i`, counted through them all, has the label `i` and starts with it."""
    rng, paths = np.random.default_rng(0), [folder / f"rows{n}.h5" for n in range(CACHES)]
    for n, path in enumerate(paths):
        labels = np.arange(n * rows, (n + 1) * rows)
        values = rng.integers(0, 256, (rows, ROW_BYTES), np.uint8)
        values[:, :8] = labels[:, None].view(np.uint8)
        if not path.exists():
            with h5py.File(path, "w") as file:
                file["value"], file["label"] = values, labels
    return paths


def joined(folder, rows, rounds):
    from lazyds.torch import StreamDataset

    paths, cache = write_rows(folder, rows), functools.partial(lazyds.materialize, cache_dir=folder)
    openers = {
        "one cache": lambda: cache(lazyds.HDF5(paths)),
        f"concat of {CACHES}": lambda: lazyds.concat([cache(lazyds.HDF5(each)) for each in paths]),
        f"per_file, {CACHES} parts": lambda: cache(lazyds.HDF5(paths), per_file=True),
    }
    for name, opener in openers.items():
        batches = StreamDataset(opener(), BATCH, seed=0)
        seen = np.concatenate(
            [[b["label"], b["value"].numpy().view("<i8")[:, 0]] for b in batches], 1
        )
        if (seen[0] != seen[1]).any() or sorted(seen[0]) != list(range(CACHES * rows)):
            raise WrongDataError(name)

    def epoch(stream, count):
        stream.set_epoch(count)
        return CACHES * rows / harness.seconds(lambda: sum(1 for _ in stream))

    first, later = ({name: [] for name in openers} for _ in range(2))
    for _ in range(rounds):
        for name, opener in openers.items():
            stream = StreamDataset(opener(), BATCH, seed=0)
            first[name].append(epoch(stream, 0))
            later[name] += [epoch(stream, count) for count in (1, 2, 3)]
    print_table(
        f"Shuffled rows of 3 KiB a second, {CACHES * rows:,} in all",
        ["", "first epoch", "later epochs"],
        [[name, Figure(first[name]), Figure(later[name])] for name in openers],
    )
    return [
        Target(f"{name}, {when}", Figure(of[name]).median / Figure(of["one cache"]).median, 0.7)
        for name in list(openers)[1:]
        for when, of in (("first epoch", first), ("later epochs", later))
    ]


def write_week(folder, week, photos, count):
    """A tar with a class of its own, which comes first and so renumbers all the others."""
    names = (f"{'old' if n % 2 else f'new{99 - week}'}/{n}.jpg" for n in range(count))
    # The last byte makes each tar's content its own.
    files = (photos[n % len(photos)] + bytes([week]) for n in range(count))
    return harness.write_tar(folder / f"week{week}.tar", zip(names, files, strict=True))


def eleventh(folder, photos, count, rounds):
    tars = [write_week(folder, week, photos, count) for week in range(11)]
    kinds = {"original files": {}, "128-pixel images": {"size": 128}}

    def costs(cache_dir, paths, options):
        """The seconds that a call takes, and the bytes that it adds, stages included."""
        before, start = disk_bytes(cache_dir), time.perf_counter()
        ds = lazyds.materialize(lazyds.Images(paths, **options), per_file=True, cache_dir=cache_dir)
        seconds = time.perf_counter() - start
        if ds.sizes["sample"] != count * len(paths) or ds.label.max() != len(paths):
            raise WrongDataError("samples or classes were lost")
        return np.array([seconds, disk_bytes(cache_dir) - before])

    # So that the first ten do not pay for imports.
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        costs(Path(scratch), tars[:1], {})
    lines, targets = [], []
    for kind, options in kinds.items():
        taken = []
        for _ in range(rounds):
            with tempfile.TemporaryDirectory(dir=folder) as scratch:
                taken.append([costs(Path(scratch), each, options) for each in (tars[:10], tars)])
        ten, one = np.median(taken, 0)
        lines.append([kind, *map(number, (ten[0], one[0], ten[1] / 1e6, one[1] / 1e6))])
        for what, share in zip(("time", "disk"), one / ten, strict=True):
            targets.append(Target(f"an eleventh tar, {kind}: {what}", share, 0.15, at_most=True))
    header = ["", "ten, s", "eleventh, s", "ten, MB", "eleventh, MB"]
    print_table(f"Tars of {count:,} photographs", header, lines)
    return targets


def disk_bytes(folder):
    return sum(each.stat().st_size for each in harness.files_under(folder))


def main():
    parser = harness.arguments(__doc__)
    harness.add_subset(parser, "--only", ["joined", "eleventh"])
    args, targets = parser.parse_args(), []
    with harness.data_folder(args.data) as folder:
        if "joined" in args.only:
            targets += joined(folder, 20 if args.quick else 3000, args.rounds)
        if "eleventh" in args.only:
            photos = harness.photographs(args.photos)
            targets += eleventh(folder, photos, 4 if args.quick else 500, args.rounds)
    harness.print_targets(targets)


if __name__ == "__main__":
    main()
