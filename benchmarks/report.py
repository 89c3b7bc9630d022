"""The comparison's tables."""

import math
from collections.abc import Sequence

from benchmarks.compare import Result
from benchmarks.harness import Figure, Target, number, print_table
from benchmarks.trials import Pass
from benchmarks.workloads import Workload

STREAM, MAP = "lazyds-stream", "lazyds-map"


def rates(passes: Sequence[Pass]) -> Figure:
    return Figure([each.rate for each in passes])


def print_results(workload: Workload, results: Sequence[Result], disk: Sequence[float]) -> None:
    """Print a workload's rates and times, and its failures."""

    def cell(passes: Sequence[Pass]) -> str:
        return f"{rates(passes)}{'*' * any(each.partial for each in passes)}" if passes else ""

    def wait(passes: Sequence[Pass]) -> str:
        return str(Figure([each.wait for each in passes])) if passes else ""

    sound = [each for each in results if not each.error]
    stream = next((rates(each.later).median for each in sound if each.contender == STREAM), None)
    header = ["contender", "workers", "later epochs", "stream / this", "first epoch", "first, cold"]
    header += ["build (s)", "first batch (s)", "cold (s)"]
    rows = [
        [
            each.contender,
            each.workers,
            cell(each.later),
            f"{number(stream / rates(each.later).median)}x" if stream else "",
            cell(each.first),
            cell(each.cold),
            number(each.build) if each.build else "",
            wait(each.first),
            wait(each.cold),
        ]
        for each in sorted(sound, key=lambda each: -rates(each.later).median)
    ]
    print_table(f"{workload.title}: {workload.length:,} samples, per second", header, rows)
    if disk and workload.name == "raw":
        print(f"\nThe disk's sequential rate: {Figure([each / 1e6 for each in disk])} MB/s")
    for each in results:
        if each.error:
            print(f"\nFAILED: {each.contender}: {each.error}", flush=True)


def targets(results: Sequence[Result], raw: Workload, disk: Sequence[float]) -> list[Target]:
    """Each target with the ratio reached. `disk` is the rate measured on the raw workload."""

    def rate(workload: str, name: str, phase: str = "later", alone: bool = False) -> float:
        for each in results:
            chosen = each.workers == 0 if alone else each.best
            passes = getattr(each, phase)
            if (each.workload, each.contender) == (workload, name) and chosen and not each.error:
                return rates(passes).median if passes else math.nan
        return math.nan

    stream, mapped, alone = rate("raw", STREAM), rate("raw", MAP), rate("raw", MAP, alone=True)
    jpeg = rate("jpeg", STREAM)
    rivals = [rate("raw", name) for name in ("h5py", "datasets", "litdata")]
    best_rival = math.nan if any(map(math.isnan, rivals)) else max(rivals)
    disk_rows = Figure(disk).median / math.prod(raw.shape) if disk else math.nan
    table = [
        (
            "raw, no workers: MapDataset / h5py kept open",
            alone / rate("raw", "h5py", alone=True),
            3,
        ),
        (
            "raw, no workers: MapDataset / h5py reopened",
            alone / rate("raw", "h5py-reopen", alone=True),
            30,
        ),
        ("raw: MapDataset / best of h5py, datasets, litdata", mapped / best_rival, 4),
        ("raw: stream / FFCV, floor", stream / rate("raw", "ffcv"), 1.5),
        ("raw: stream / FFCV", stream / rate("raw", "ffcv"), 2),
        ("raw: stream / memory map, floor", stream / rate("raw", "memmap"), 0.8),
        ("raw: stream / memory map", stream / rate("raw", "memmap"), 0.9),
        ("raw: stream, first epoch / later ones", rate("raw", STREAM, "first") / stream, 0.6),
        ("raw: MapDataset, first epoch / later ones", rate("raw", MAP, "first") / mapped, 0.6),
        ("raw: stream, cold / the disk in order", rate("raw", STREAM, "cold") / disk_rows, 0.7),
        ("256 bytes: stream / h5py", rate("256b", STREAM) / rate("256b", "h5py"), 25),
        ("256 bytes: MapDataset / memory map", rate("256b", MAP) / rate("256b", "memmap"), 0.25),
        ("JPEG: stream / timm, floor", jpeg / rate("jpeg", "timm"), 1.6),
        ("JPEG: stream / timm", jpeg / rate("jpeg", "timm"), 2.2),
        ("JPEG: stream / DALI on the CPU", jpeg / rate("jpeg", "dali"), 1.7),
        ("JPEG: stream / FFCV", jpeg / rate("jpeg", "ffcv"), 1),
    ]
    return [Target(work, None if math.isnan(ratio) else ratio, goal) for work, ratio, goal in table]
