"""Running the contenders in turn on one workload."""

import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from itertools import pairwise
from statistics import median

from benchmarks.contenders import Contender, Format
from benchmarks.harness import evict, read_through
from benchmarks.trials import Pass, Reader, Trial, convert
from benchmarks.workloads import Workload

# The targets for `MapDataset` against h5py hold without workers, so these also run that way.
ALSO_WITHOUT_WORKERS = {"lazyds-map", "h5py", "h5py-reopen", "zarr", "tensorstore"}
# A JPEG batch takes a second, and fewer than a few batches measure nothing.
JPEG_BOX_FACTOR = 8


@dataclass(frozen=True)
class Settings:
    """How long and how often to measure. `box` is in seconds."""

    rounds: int
    box: float
    workers: int | None = None
    cold: bool = True
    rebuild: bool = False


@dataclass
class Result:
    """One row of the comparison. `best` says that this is the contender's best worker count."""

    workload: str
    contender: str
    workers: int = 0
    best: bool = True
    build: float | None = None
    first: list[Pass] = field(default_factory=list)
    later: list[Pass] = field(default_factory=list)
    cold: list[Pass] = field(default_factory=list)
    error: str = ""


def compare(
    workload: Workload, contenders: Sequence[Contender], settings: Settings
) -> tuple[list[Result], list[float]]:
    """Each contender's results, and the disk's sequential rate in bytes per second."""
    entries = list(_entries(workload, contenders, settings))
    box = settings.box * (JPEG_BOX_FACTOR if workload.kind == "jpeg" else 1)
    spent = [0.0] * len(entries)

    def fresh_epochs(rounds: int, cold: bool) -> None:
        # A fresh process costs some peers many seconds, so those get fewer rounds.
        for _ in range(rounds):
            for index, (contender, result) in enumerate(entries):
                if result.error or spent[index] > 3 * settings.box or (cold and not result.best):
                    continue
                if cold:
                    evict(contender.path(workload))
                start = time.perf_counter()
                with _recording(result), Trial() as trial:
                    trial.open(contender, workload, result.workers)
                    (result.cold if cold else result.first).append(trial.read(Reader.first, box))
                # The ratios of the targets need every round of lazyds.
                spent[index] += (time.perf_counter() - start) * (contender.package != "lazyds")

    with ExitStack() as stack:
        trials = [stack.enter_context(Trial()) for _ in entries]
        for index, ((contender, result), trial) in enumerate(zip(entries, trials, strict=True)):
            if not result.error:
                start = time.perf_counter()
                with _recording(result):
                    trial.open(contender, workload, result.workers)
                    result.first.append(trial.read(Reader.first, box))
                    trial.settle()
                    trial.read(Reader.check, settings.box)
                    trial.settle()
                spent[index] += (time.perf_counter() - start) * (contender.package != "lazyds")
        for _ in range(settings.rounds):
            for (_, result), trial in zip(entries, trials, strict=True):
                if not result.error:
                    with _recording(result):
                        result.later.append(trial.read(Reader.later, box))
                        trial.settle()
    _correct_probes([result for _, result in entries])
    # Only the raw rows have targets for the first epoch, so only they are worth its repeats.
    rounds = settings.rounds if workload.name == "raw" else 1
    fresh_epochs(rounds - 1, cold=False)

    disk = []
    if settings.cold and evict(workload.npy):
        spent = [0.0] * len(entries)
        for _ in range(rounds):
            evict(workload.npy)
            start = time.perf_counter()
            disk.append(read_through(workload.npy) / (time.perf_counter() - start))
            fresh_epochs(1, cold=True)
    return [result for _, result in entries], disk


def _entries(
    workload: Workload, contenders: Sequence[Contender], settings: Settings
) -> Iterator[tuple[Contender, Result]]:
    """Convert the data for each contender, warm it, and choose a worker count."""
    converted = set()
    for contender in contenders:
        if workload.kind not in contender.kinds:
            continue
        result = Result(workload.name, contender.name)
        with _recording(result):
            if isinstance(files := contender.files, Format):
                read_through(workload.npy)
                build = convert(files, workload, settings.rebuild and files not in converted)
                result.build = build if files.name == contender.package else None
                converted.add(files)
            read_through(contender.path(workload))
            result.workers = _best_workers(contender, workload, settings)
        yield contender, result
        if result.workers and workload.name == "raw" and contender.name in ALSO_WITHOUT_WORKERS:
            yield contender, Result(workload.name, contender.name, best=False)


def _best_workers(contender: Contender, workload: Workload, settings: Settings) -> int:
    if settings.workers is not None:
        return min(contender.workers, key=lambda each: abs(each - (settings.workers or 0)))

    if len(contender.workers) == 1:
        return contender.workers[0]
    if contender.fast and workload.kind != "jpeg":
        return _best_in_turns(contender, workload, settings)

    def probe(workers: int) -> float:
        with Trial() as trial:
            trial.open(contender, workload, workers)
            return trial.read(Reader.later, settings.box / 2, True).rate

    return max(contender.workers, key=probe)


def _best_in_turns(contender: Contender, workload: Workload, settings: Settings) -> int:
    """Measure each count as the comparison does. One short probe is too noisy to choose."""
    rates: dict[int, list[float]] = {workers: [] for workers in contender.workers}
    with ExitStack() as stack:
        trials = {workers: stack.enter_context(Trial()) for workers in rates}
        for workers, trial in trials.items():
            trial.open(contender, workload, workers)
            trial.read(Reader.first, settings.box)  # Leave the checksums out of it.
            trial.settle()
        for _ in range(settings.rounds):
            for workers, trial in trials.items():
                rates[workers].append(trial.read(Reader.later, settings.box).rate)
                trial.settle()
    return max(rates, key=lambda workers: median(rates[workers]))


def _correct_probes(results: Sequence[Result]) -> None:
    """A short probe can err, and no contender should be judged by the slower of its two rows."""
    for probed, alone in pairwise(results):
        if not (alone.best or probed.error or alone.error):
            with_workers, without = (median(p.rate for p in each.later) for each in (probed, alone))
            probed.best, alone.best = with_workers >= without, with_workers < without


@contextmanager
def _recording(result: Result) -> Iterator[None]:
    """Put a contender's failure in its row, and carry on with the others."""
    try:
        yield
    except Exception as error:
        result.error = f"{type(error).__name__}: {' '.join(str(error).split())[-400:]}"
