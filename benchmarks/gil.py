"""The share of each path's CPU time that holds the GIL, and so the cores that one process can use.

A timer of CPU time interrupts whichever thread is running, and asks Python whether that thread
holds the GIL. Python's own signal handlers would wait for the GIL, so this one is a few lines of C.
It needs Linux and `cc`.
"""

import ctypes
import hashlib
import signal
import subprocess
import time
import warnings
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import lazyds
from benchmarks import harness, masks, zarr_in_place
from benchmarks.contenders import CACHE, Epochs, open_map, open_stream, shuffled
from benchmarks.harness import Target, number
from benchmarks.trials import convert
from benchmarks.workloads import BATCH, CROP, workloads
from lazyds.torch import Flip, MapDataset, RandomResizedCrop, StreamDataset

HANDLER = """
#include <signal.h>
_Atomic long ticks[2];
static int (*holds_gil)(void);
static void tick(int number) { ticks[holds_gil() != 0]++; }
void install(int (*check)(void)) {
    holds_gil = check;
    sigaction(SIGPROF, &(struct sigaction){.sa_handler = tick, .sa_flags = SA_RESTART}, 0);
}
"""
# The kernel rounds this up to its own tick.
INTERVAL_SECONDS = 0.001


class Share(NamedTuple):
    """The share of the ticks that held the GIL, their number, and the CPU time of a sample."""

    held: float
    ticks: int
    seconds: float


class Sampler:
    """Counts the ticks of this process's CPU time, with the GIL and without it."""

    def __init__(self) -> None:
        with TemporaryDirectory() as folder:
            path = Path(folder, "handler.so")
            command = ["cc", "-shared", "-fPIC", "-O1", "-x", "c", "-", "-o", str(path)]
            subprocess.run(command, input=HANDLER, text=True, check=True)
            library = ctypes.CDLL(str(path))
        library.install(ctypes.pythonapi.PyGILState_Check)
        self.ticks = (ctypes.c_long * 2).in_dll(library, "ticks")

    def measure(self, work: Iterable[int], seconds: float) -> Share:
        """Go through `work`, which yields counts of samples, for this much CPU time."""
        self.ticks[:] = 0, 0
        start, samples = time.process_time(), 0
        signal.setitimer(signal.ITIMER_PROF, INTERVAL_SECONDS, INTERVAL_SECONDS)
        try:
            for done in work:
                samples += done
                if time.process_time() - start > seconds:
                    break
        finally:
            signal.setitimer(signal.ITIMER_PROF, 0)
        free, held = self.ticks
        return Share(held / (free + held), free + held, (time.process_time() - start) / samples)


def known_case(sampler: Sampler, loops: int, hashed: int, seconds: float) -> tuple[float, float]:
    """The share by each thread's clock and by the sampler, for a loop and a hash taking turns.

    The loop holds the GIL and `hashlib` releases it. They run on two threads, as a stream does.
    """
    data, looping, whole = bytes(hashed), [], []

    def job(_: int) -> tuple[float, float]:
        start = time.thread_time()
        for _ in range(loops):
            pass
        middle = time.thread_time()
        hashlib.sha256(data)
        return middle - start, time.thread_time() - start

    def jobs() -> Iterator[int]:
        with ThreadPoolExecutor(2) as pool:
            while True:
                for held, spent in pool.map(job, range(8)):
                    looping.append(held)
                    whole.append(spent)
                yield 1

    with closing(jobs()) as work:
        found = sampler.measure(work, seconds)
    return sum(looping) / sum(whole), found.held


def of_stream(stream: StreamDataset) -> Epochs:
    def epochs(epoch: int) -> StreamDataset:
        stream.set_epoch(epoch)
        return stream

    return epochs


def compared(name: str, root: Path, args: Any) -> tuple[Epochs, Epochs]:
    """One of the comparison's workloads, from the same files."""
    workload = workloads(root, args.quick)[name]
    workload.generate(harness.photographs(args.photos) if name == "jpeg" else [])
    convert(CACHE, workload, again=False)
    folder = workload.folder / CACHE.name
    return open_stream(workload, folder, 0), open_map(workload, folder, 0)


def with_masks(name: str, root: Path, args: Any) -> tuple[Epochs, Epochs]:
    length = 64 if args.quick else 1_024
    members = masks.pairs(harness.photographs(args.photos), length, is_grey=False)
    tar = harness.write_tar(root / f"masks-{length}.tar", members)
    fields = {"image": "images/*.jpg", "mask": "masks/*.png"}
    source = lazyds.Samples(tar, fields, kinds={"mask": "mask"})
    ds = lazyds.materialize(source, cache_dir=root / "masks-cache")
    options: dict[str, Any] = {"keys": list(fields), "augment": [RandomResizedCrop(CROP), Flip()]}
    return of_stream(StreamDataset(ds, BATCH, **options)), shuffled(MapDataset(ds, **options), 0)


def in_place(name: str, root: Path, args: Any) -> tuple[Epochs, Epochs]:
    rows = 64 if args.quick else 2_000
    ds = lazyds.open(zarr_in_place.weather_like(root / f"weather-like-{rows}.zarr", rows))
    stream = StreamDataset(ds, zarr_in_place.BATCH, shuffle="block")
    return of_stream(stream), shuffled(MapDataset(ds), 0)


PATHS: dict[str, Callable[[str, Path, Any], tuple[Epochs, Epochs]]] = {
    **dict.fromkeys(["raw", "3k", "256b", "ragged", "jpeg"], compared),
    "masks": with_masks,
    "zarr": in_place,
}


def sizes(batches: Iterable[Any]) -> Iterator[int]:
    """The samples in each batch. No variable has fewer rows than that."""
    return (min(map(len, batch.values())) for batch in batches)


def later_epochs(sampler: Sampler, epochs: Epochs, seconds: float) -> Share:
    """Whole epochs, so that no work is counted whose samples are not."""
    # The first epoch checks every chunk.
    sum(sizes(epochs(0)))
    return sampler.measure((sum(sizes(epochs(epoch))) for epoch in count(1)), seconds)


def main() -> None:
    parser = harness.arguments(__doc__)
    harness.add_subset(parser, "--only", list(PATHS))
    parser.add_argument("--seconds", type=float, default=5, help="CPU time for each measurement")
    args = parser.parse_args()
    sampler, seconds = Sampler(), 0.15 if args.quick else args.seconds
    # That a store in place is slow through MapDataset.
    warnings.simplefilter("ignore", lazyds.LazydsWarning)

    cases = [(100_000, 0), (50_000, 4 << 20), (0, 4 << 20)]
    known = [known_case(sampler, *case, min(seconds, 2)) for case in cases]
    rows = [[f"{share:.1%}" for share in pair] for pair in known]
    harness.print_table("Known cases", ["by the threads' clocks", "by sampling"], rows)

    rows = []
    with harness.data_folder(args.data) as root:
        for name in args.only:
            adapters = PATHS[name](name, root, args)
            for adapter, epochs in zip(["stream", "MapDataset"], adapters, strict=True):
                share = later_epochs(sampler, epochs, seconds)
                # MapDataset starts no threads, and each of a loader's workers has its own GIL.
                cores = number(1 / max(share.held, 1 / share.ticks)) if adapter == "stream" else ""
                cost = number(share.seconds * 1e6)
                rows.append([name, adapter, cost, f"{share.held:.1%}", share.ticks, cores])
    header = ["path", "adapter", "CPU µs a sample", "holds the GIL", "ticks", "most cores"]
    harness.print_table("One process", header, rows)
    error = max(abs(expected - found) for expected, found in known)
    harness.print_targets([Target("error on the known cases, in points", 100 * error, 5, True)])


if __name__ == "__main__":
    main()
