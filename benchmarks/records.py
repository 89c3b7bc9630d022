"""Build a cache from a file shaped like QM9 and read ragged batches, against plain h5py and torch.

The default is a tenth of QM9's records. `--full` is all of them, and takes ten times as long.
"""

import shutil
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from benchmarks import harness
from lazyds import Records, materialize

QM9_RECORDS = 133_885
BATCH = 256
PER_SYSTEM = ["internal_energy_at_0K", "dipole_moment_per_system"]
KEYS = ["atomic_numbers", "positions", *PER_SYSTEM]

_ENERGY = ("energy", "kilojoule_per_mole")
_DIPOLE = ("dipole_moment", "elementary_charge * nanometer")
_SCALARS = {
    "dipole_moment_scalar_per_system": _DIPOLE,
    "electronic_spatial_extent": ("area", "nanometer ** 2"),
    "energy_of_homo": _ENERGY,
    "enthalpy_at_298.15K": _ENERGY,
    "free_energy_at_298.15K": _ENERGY,
    "heat_capacity_at_298.15K": ("heat_capacity", "kilojoule_per_mole / kelvin"),
    "internal_energy_at_0K": _ENERGY,
    "internal_energy_at_298.15K": _ENERGY,
    "lumo-homo_gap": _ENERGY,
    "polarizability": ("polarizability", "nanometer ** 3"),
    "zero_point_vibrational_energy": _ENERGY,
}
_TEXTS = ["idx", "inchi_b3lyp", "inchi_corina", "smiles_b3lyp", "smiles_gdb-17", "tag"]


def qm9_like(path: Path, records: int = QM9_RECORDS) -> Path:
    """Write a file in the layout of modelforge's QM9, unless an earlier run did.

    Each record has its 24 datasets and their attrs, and 3 to 29 atoms, 18 on average. The values
    of `KEYS` are random. The rest are copied from a template, which is several times faster.
    """
    if path.exists():
        return path
    rng, partial = np.random.default_rng(0), path.with_name(path.name + ".partial")
    with (
        h5py.File("templates", "w", driver="core", backing_store=False) as templates,
        h5py.File(partial, "w") as file,
    ):
        for atoms in range(3, 30):
            _template(templates.create_group(str(atoms)), atoms)
        for number, atoms in enumerate(rng.normal(18, 3, records).round().clip(3, 29).astype(int)):
            name = f"dsgdb9nsd_{number + 1:06}"
            h5py.h5o.copy(templates.id, str(atoms).encode(), file.id, name.encode())
            for key in KEYS:
                dataset = h5py.h5d.open(file.id, f"{name}/{key}".encode())
                is_numbers, shape = key == "atomic_numbers", dataset.shape
                values = rng.choice([1, 6, 7, 8, 9], shape) if is_numbers else rng.random(shape)
                dataset.write(h5py.h5s.ALL, h5py.h5s.ALL, values)
    return partial.replace(path)


def _template(group: h5py.Group, atoms: int) -> None:
    def add(key: str, values: object, *tags: str) -> None:
        attrs = dict(zip(("format", "property_type", "u"), tags, strict=False))
        group.create_dataset(key, data=values).attrs.update(attrs)

    add("n_configs", 1, "meta_data")
    add("atomic_numbers", np.ones((atoms, 1), np.int64), "atomic_numbers", "atomic_numbers")
    add("positions", np.ones((1, atoms, 3)), "per_atom", "length", "nanometer")
    add("partial_charges", np.ones((1, atoms, 1)), "per_atom", "charge", "elementary_charge")
    add("dipole_moment_per_system", np.ones((1, 3)), "per_system", *_DIPOLE)
    add("rotational_constants", np.ones((1, 3)), "per_system", "frequency", "gigahertz")
    modes = np.ones((1, 3 * atoms - 6))
    add("harmonic_vibrational_frequencies", modes, "per_system", "wavenumber", "1 / centimeter")
    for key, about in _SCALARS.items():
        add(key, np.ones((1, 1)), "per_system", *about)
    for key in _TEXTS:
        add(key, "C" * atoms, "meta_data", "meta_data", "dimensionless")


def build_npz(path: Path, npz: Path) -> None:
    """The peer: read the keys, their units and `n_configs` with h5py, and save an `.npz`."""
    arrays: dict[str, list[Any]] = {key: [] for key in KEYS}
    units: dict[str, object] = {}
    atoms, conformers = [], []
    with h5py.File(path) as file:
        for group in file.values():
            conformers.append(group["n_configs"][()])
            for key in KEYS:
                dataset = group[key]
                unit = dataset.attrs.get("u")
                if units.setdefault(key, unit) != unit:
                    raise ValueError(f"{dataset.name} is in {unit}, not {units[key]}")
                values = dataset[()]
                arrays[key].append(values.reshape(-1, values.shape[-1]))
            atoms.append(len(arrays["atomic_numbers"][-1]))
    joined = {key: np.concatenate(each) for key, each in arrays.items()}
    np.savez(npz, atoms=atoms, conformers=conformers, **joined)


def cache(path: Path, cache_dir: Path) -> Any:
    """Find or build the cache."""
    return materialize(Records(path, keys=KEYS), cache_dir=cache_dir)


def build_cache(path: Path, cache_dir: Path) -> None:
    """Hash, index, check the units and write the cache."""
    cache(path, cache_dir)


def sliced_batches(npz: Path) -> Callable[[Any], Iterator[dict[str, Any]]]:
    """The peer: slice each molecule out of tensors in RAM, and join them with `torch.cat`."""
    import torch

    with np.load(npz) as saved:
        data = {key: torch.from_numpy(saved[key]) for key in KEYS}
        bounds = [0, *np.cumsum(saved["atoms"]).tolist()]

    def item(row: int) -> dict[str, Any]:
        atoms = slice(bounds[row], bounds[row + 1])
        return {key: data[key][row if key in PER_SYSTEM else atoms] for key in KEYS}

    def batches(order: Any) -> Iterator[dict[str, Any]]:
        for start in range(0, len(order), BATCH):
            items = [item(row) for row in order[start : start + BATCH].tolist()]
            join = {key: torch.stack if key in PER_SYSTEM else torch.cat for key in KEYS}
            batch = {key: join[key]([each[key] for each in items]) for key in KEYS}
            counts = torch.tensor([len(each["positions"]) for each in items])
            yield batch | {
                "positions_count": counts,
                "positions_index": torch.repeat_interleave(counts),
            }

    return batches


def compare_builds(path: Path, npz: Path, cache_dir: Path, rounds: int) -> float:
    """Print the time and memory of each build from nothing, and return lazyds's speed-up."""
    peaks: dict[str, int] = {}

    def measure(name: str, build: Callable[[Path, Path], None], target: Path) -> float:
        shutil.rmtree(target, ignore_errors=True)
        run = harness.in_subprocess(_timed, build, path, target)
        peaks[name] = max(peaks.get(name, 0), run.peak)
        return run.result

    harness.read_through(path)
    times = harness.in_turn(
        {
            "h5py loop": lambda: measure("h5py loop", build_npz, npz),
            "lazyds": lambda: measure("lazyds", build_cache, cache_dir),
        },
        rounds,
    )
    ratios = {name: times["h5py loop"].median / each.median for name, each in times.items()}
    harness.print_table(
        "Building, with a warm page cache",
        ["builder", "seconds", "speed-up", "peak MB"],
        [
            [name, each, harness.number(ratios[name]), harness.number(peaks[name] / 1e6)]
            for name, each in times.items()
        ],
    )
    return ratios["lazyds"]


def _timed(build: Callable[[Path, Path], None], path: Path, target: Path) -> float:
    # In the fresh process, and after its imports.
    return harness.seconds(lambda: build(path, target))


def reader(name: str, path: Path, npz: Path, cache_dir: Path) -> Callable[[], Iterator[Any]]:
    """A function that gives one shuffled epoch of batches."""
    from torch.utils.data import DataLoader

    from lazyds.torch import MapDataset, StreamDataset, collate

    if name == "slices and torch.cat":
        batches, rng = sliced_batches(npz), np.random.default_rng(0)
        with np.load(npz) as saved:
            samples = len(saved["atoms"])
        return lambda: batches(rng.permutation(samples))
    ds = cache(path, cache_dir)
    if name == "lazyds StreamDataset":
        stream = StreamDataset(ds, BATCH, keys=KEYS)

        def next_epoch() -> Iterator[Any]:
            stream.set_epoch(stream.epoch + 1)
            return iter(stream)

        return next_epoch
    return DataLoader(MapDataset(ds, keys=KEYS), BATCH, shuffle=True, collate_fn=collate).__iter__


def read_rate(name: str, path: Path, npz: Path, cache_dir: Path, box: float) -> float:
    """Molecules per second, over whole epochs after the first."""
    epoch = reader(name, path, npz, cache_dir)
    sum(1 for _ in epoch())
    done, start = 0, time.perf_counter()
    while (elapsed := time.perf_counter() - start) < box:
        done += sum(len(batch["positions_count"]) for batch in epoch())
    return done / elapsed


def compare_reads(path: Path, npz: Path, cache_dir: Path, rounds: int, box: float) -> float:
    """Print each reader's rate and memory, and return the speed-up of `StreamDataset`."""
    names = ["slices and torch.cat", "lazyds StreamDataset", "lazyds MapDataset"]
    peaks = dict.fromkeys(names, 0)

    def measure(name: str) -> float:
        run = harness.in_subprocess(read_rate, name, path, npz, cache_dir, box)
        peaks[name] = max(peaks[name], run.peak)
        return run.result

    rates = harness.in_turn({name: lambda name=name: measure(name) for name in names}, rounds)
    ratios = {name: each.median / rates[names[0]].median for name, each in rates.items()}
    harness.print_table(
        f"Shuffled ragged batches of {BATCH}",
        ["reader", "molecules/s", "speed-up", "peak MB"],
        [
            [name, each, harness.number(ratios[name]), harness.number(peaks[name] / 1e6)]
            for name, each in rates.items()
        ],
    )
    return ratios["lazyds StreamDataset"]


def check(path: Path, npz: Path, cache_dir: Path) -> None:
    """Stop unless the cache holds what the `.npz` does, and all the readers batch it alike."""
    ds = cache(path, cache_dir)
    with np.load(npz) as saved:
        for key in KEYS:
            np.testing.assert_array_equal(ds[key].values, saved[key], strict=True)
        np.testing.assert_array_equal(ds["atom_count"].values, saved["atoms"])
        energies = saved[PER_SYSTEM[0]][:, 0]
    # The energies are distinct, so they say which molecules a shuffled batch holds.
    by_energy, peer = np.argsort(energies), sliced_batches(npz)
    for name in ("lazyds StreamDataset", "lazyds MapDataset"):
        seen = []
        for batch in reader(name, path, npz, cache_dir)():
            rows = by_energy[
                np.searchsorted(energies, batch[PER_SYSTEM[0]][:, 0], sorter=by_energy)
            ]
            seen += rows.tolist()
            for key, expected in next(peer(rows)).items():
                np.testing.assert_array_equal(batch[key], expected, err_msg=f"{name}: {key}")
        np.testing.assert_array_equal(np.unique(seen), np.arange(len(energies)))


def main() -> int:
    parser = harness.arguments(__doc__)
    parser.add_argument("--full", action="store_true", help=f"all {QM9_RECORDS:,} records")
    args = parser.parse_args()
    records = 300 if args.quick else QM9_RECORDS if args.full else QM9_RECORDS // 10
    rounds, box = (1, 0.05) if args.quick else (args.rounds, 1.0)
    with harness.data_folder(args.data) as folder:
        path = qm9_like(folder / f"qm9-like-{records}.hdf5", records)
        print(f"{records:,} records, {path.stat().st_size / 1e6:,.0f} MB, {harness.cores()} cores")
        npz, cache_dir = path.with_suffix(".npz"), path.with_suffix(".cache")
        building = compare_builds(path, npz, cache_dir, rounds)
        check(path, npz, cache_dir)
        print("\nThe cache, the .npz and the batches of all readers hold the same values.")
        hits = [1000 * harness.seconds(lambda: cache(path, cache_dir)) for _ in range(5)]
        reading = compare_reads(path, npz, cache_dir, rounds, box)
    harness.print_targets(
        [
            harness.Target("building, times the h5py loop", building, 2),
            harness.Target("ragged batches, times slices and torch.cat", reading, 10),
            harness.Target("cache hit, ms", harness.Figure(hits).median, 100, at_most=True),
        ]
    )
    return 0


if __name__ == "__main__":
    sys.exit(main())
