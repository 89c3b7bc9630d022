"""What the benchmarks share: arguments, rounds, ratio tables, memory and the page cache."""

import argparse
import io
import multiprocessing
import os
import statistics
import tarfile
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor, wait
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, TypeVar

import psutil

T = TypeVar("T")

# Memory counts as flat if ten times the data needs no more than this many times as much.
FLAT = 1.25

os.environ.setdefault("LAZYDS_PROGRESS", "0")


def arguments(description: str | None) -> argparse.ArgumentParser:
    """A parser with the options that every benchmark takes."""
    parser = argparse.ArgumentParser(description=description)
    shared = os.environ.get("LAZYDS_TEST_DATA")
    parser.add_argument("--quick", action="store_true", help="tiny sizes, to see that it runs")
    parser.add_argument("--data", type=Path, help="keep generated data here between runs")
    parser.add_argument("--rounds", type=int, default=3, help="measurements of each contender")
    parser.add_argument(
        "--photos",
        type=Path,
        default=Path(shared, "photos") if shared else None,
        help="a folder of JPEG photographs (default: $LAZYDS_TEST_DATA/photos)",
    )
    return parser


def add_subset(parser: argparse.ArgumentParser, option: str, names: Sequence[str]) -> None:
    """Add an option that takes some of these names, joined by commas. All are the default."""

    def subset(text: str) -> list[str]:
        if unknown := set(text.split(",")) - set(names):
            raise argparse.ArgumentTypeError(f"{sorted(unknown)} not among {', '.join(names)}")
        return text.split(",")

    parser.add_argument(option, type=subset, default=list(names), help=f"any of {','.join(names)}")


@contextmanager
def data_folder(kept: Path | None) -> Iterator[Path]:
    """The folder given as `--data`, or else a temporary one."""
    if kept is None:
        with tempfile.TemporaryDirectory(prefix="lazyds-benchmark-") as folder:
            yield Path(folder)
    else:
        kept.mkdir(parents=True, exist_ok=True)
        yield kept.resolve()


def cores() -> int:
    """The cores that this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@dataclass(frozen=True)
class Figure:
    """Repeated measurements of one quantity."""

    values: Sequence[float]

    @property
    def median(self) -> float:
        return statistics.median(self.values)

    @property
    def spread(self) -> float:
        """The range of the values, as a share of their median."""
        return (max(self.values) - min(self.values)) / self.median if self.median else 0.0

    def __str__(self) -> str:
        spread = f" ±{self.spread / 2:.0%}" if len(self.values) > 1 else ""
        return number(self.median) + spread


def number(value: float) -> str:
    """Three significant digits, or all the digits before the point."""
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def seconds(work: Callable[[], object]) -> float:
    """The wall-clock time that `work` takes."""
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def in_turn(contenders: Mapping[str, Callable[[], float]], rounds: int) -> dict[str, Figure]:
    """Take one measurement from each contender per round, so that noise falls on all alike."""
    taken = [{name: measure() for name, measure in contenders.items()} for _ in range(rounds)]
    return {name: Figure([each[name] for each in taken]) for name in contenders}


def print_table(title: str, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print a Markdown table, aligned for a terminal."""
    lines = [[str(cell) for cell in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    print(f"\n### {title}\n")
    for line in lines:
        print("|", " | ".join(map(str.ljust, line, widths)), "|", flush=True)


@dataclass(frozen=True)
class Target:
    """A figure to reach, or with `at_most` to stay under. `reached` is None if not measured."""

    work: str
    reached: float | None
    goal: float
    at_most: bool = False


def print_targets(targets: Iterable[Target]) -> None:
    """Print each target beside the figure reached."""
    rows = []
    for target in targets:
        goal = f"{'≤' if target.at_most else '≥'} {number(target.goal)}"
        if target.reached is None:
            rows.append([target.work, goal, "", "not measured"])
            continue
        met = target.reached <= target.goal if target.at_most else target.reached >= target.goal
        rows.append([target.work, goal, number(target.reached), "met" if met else "MISSED"])
    print_table("Targets", ["work", "target", "reached", ""], rows)


@dataclass(frozen=True)
class Run(Generic[T]):
    """What a function returned in a fresh process, with its time and peak memory in bytes."""

    result: T
    seconds: float
    peak: int


def in_subprocess(function: Callable[..., T], *args: Any) -> Run[T]:
    """Call a module-level function in a fresh process, sampling its memory every 10 ms.

    The memory is that of the process and its descendants, less pages mapped from files: those
    belong to the page cache, and the kernel takes them back when it needs them.
    """
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        process = psutil.Process(pool.submit(os.getpid).result())
        future = pool.submit(timed, function, *args)
        peak = 0
        while not wait([future], timeout=0.01).done:
            with suppress(psutil.Error):
                peak = max(peak, sum(map(own_memory, [process, *process.children(True)])))
        result, elapsed = future.result()
        return Run(result, elapsed, max(peak, own_memory(process)))


def own_memory(process: psutil.Process) -> int:
    """Resident bytes, less those mapped from files where the system tells them apart."""
    memory = process.memory_info()
    return int(memory.rss - getattr(memory, "shared", 0))


def timed(function: Callable[..., T], *args: Any) -> tuple[T, float]:
    """What a function returns, and the seconds that it takes."""
    start = time.perf_counter()
    return function(*args), time.perf_counter() - start


def files_under(path: Path) -> list[Path]:
    """The file itself, or every file below the folder."""
    return sorted(each for each in [path, *path.rglob("*")] if each.is_file())


def evict(path: Path) -> bool:
    """Drop a file or folder from the page cache; False where the system cannot.

    Pages that a live process has mapped stay, so close every reader first.
    """
    if not hasattr(os, "posix_fadvise"):
        return False
    for each in files_under(path):
        with each.open("rb") as file:
            os.fsync(file.fileno())  # Dirty pages cannot be dropped.
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    return True


def read_through(path: Path) -> int:
    """Read a file or folder in order, which also warms the page cache; return its bytes."""
    buffer, total = bytearray(8 << 20), 0
    for each in files_under(path):
        with each.open("rb", buffering=0) as file:
            while count := file.readinto(buffer):
                total += count
    return total


def photographs(folder: Path | None) -> list[bytes]:
    """The bytes of each JPEG in the folder, in order of name."""
    paths = sorted(folder.iterdir()) if folder and folder.is_dir() else []
    found = [path.read_bytes() for path in paths if path.suffix.lower() in {".jpg", ".jpeg"}]
    if not found:
        raise SystemExit("This benchmark needs photographs: pass --photos FOLDER with JPEG files.")
    return found


def write_tar(path: Path, members: Iterable[tuple[str, bytes]]) -> Path:
    """Write (name, content) pairs as an uncompressed tar, unless an earlier run did."""
    if not path.exists():
        partial = path.with_name(path.name + ".partial")
        with tarfile.open(partial, "w", format=tarfile.USTAR_FORMAT) as tar:
            for name, content in members:
                member = tarfile.TarInfo(name)
                member.size = len(content)
                tar.addfile(member, io.BytesIO(content))
        partial.replace(path)
    return path


def photo_tar(path: Path, photos: Sequence[bytes], count: int, classes: int = 10) -> Path:
    """A class-sorted tar whose image `i` is `photos[i % len(photos)]`, as ImageNet's is laid out.

    Its class is `i * classes // count`, so with `classes=count` the label is the image's number.
    """
    names = (f"c{i * classes // count:07}/{i:08}.jpg" for i in range(count))
    return write_tar(path, ((name, photos[i % len(photos)]) for i, name in enumerate(names)))
