"""Run lazyds and each installed peer in turn on the same data, and print the ratios."""

import json
import platform
import sys
from dataclasses import asdict
from importlib.metadata import distributions, version
from pathlib import Path

import psutil

from benchmarks import harness, report, trials
from benchmarks.compare import Result, Settings, compare
from benchmarks.contenders import CONTENDERS
from benchmarks.peers import PEERS
from benchmarks.workloads import workloads

# What to import before any timing, where the distribution's name does not say it.
MODULES = {"timm": "timm.data", "nvidia-dali-cuda120": "nvidia.dali"}


def main() -> int:
    everyone, names = [*CONTENDERS, *PEERS], list(workloads(Path(), quick=True))
    choices = sorted({name for each in everyone for name in (each.name, each.name.split("-")[0])})
    parser = harness.arguments(__doc__)
    harness.add_subset(parser, "--only", choices)
    harness.add_subset(parser, "--workloads", names)
    parser.add_argument("--box", type=float, help="seconds for which a slow peer is timed")
    parser.add_argument("--workers", type=int, help="use this worker count, and skip the probe")
    parser.add_argument("--warm", action="store_true", help="skip the cold page cache")
    parser.add_argument("--rebuild", action="store_true", help="convert kept data again")
    parser.add_argument("--json", type=Path, help="save the results, for benchmarks.chart")
    args = parser.parse_args()

    asked = [each for each in everyone if {each.name, each.name.split("-")[0]} & set(args.only)]
    contenders = [each for each in asked if any(distributions(name=each.package))]
    versions = {each.package: version(each.package) for each in contenders}
    machine = (
        f"{platform.system()} {platform.machine()}, {harness.cores()} cores, "
        f"{psutil.virtual_memory().total / 2**30:.0f} GiB, Python {platform.python_version()}"
    )
    print(f"{machine}, torch {version('torch')}")
    print(", ".join(f"{name} {number}" for name, number in versions.items()))
    if missing := [each.name for each in asked if each not in contenders]:
        print("Not installed, and skipped:", ", ".join(missing))
    photos = harness.photographs(args.photos) if "jpeg" in args.workloads else []

    modules = [MODULES.get(each, each) for each in versions]
    trials.preload([*modules, "torchvision.transforms.v2"] if photos else modules)
    box = args.box or (0.05 if args.quick else 0.5)
    settings = Settings(args.rounds, box, args.workers, not args.warm, args.rebuild)
    results: list[Result] = []
    disk: dict[str, list[float]] = {}
    with harness.data_folder(args.data) as root:
        table = workloads(root, args.quick)
        for name in args.workloads:
            table[name].generate(photos)
            found, disk[name] = compare(table[name], contenders, settings)
            report.print_results(table[name], found, disk[name])
            results += found
            targets = report.targets(results, table["raw"], disk.get("raw", []))
            if args.json:  # After each workload, so that an interrupted run keeps what it has.
                saved = {
                    "machine": machine,
                    "versions": versions,
                    "workloads": {each: table[each].title for each in disk},
                    "disk": disk.get("raw", []),
                    "results": [asdict(each) for each in results],
                    "targets": [asdict(each) for each in targets],
                }
                args.json.write_text(json.dumps(saved, indent=1))

    print("\n* Extrapolated from part of an epoch. Figures are medians ± half their range.")
    if notes := [[each.name, each.note] for each in contenders if each.note]:
        harness.print_table("Where the work differs", ["contender", "note"], notes)
    harness.print_targets(targets)
    return int(any(each.error for each in results))


if __name__ == "__main__":
    sys.exit(main())
