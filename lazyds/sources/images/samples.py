"""Which images of an index are samples, and their labels. It is saved beside the index.

In sample order it holds `members`, `edges` (where each image's bytes begin, were they laid end to
end), `label`, an array for each kind of sidecar, and `shrunk` where `max_side` is set.
"""

from collections import Counter
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from lazyds.errors import SourceError
from lazyds.fetch.locate import natural_order
from lazyds.fetch.workspace import Workspace
from lazyds.model.runs import Rows, offsets_of
from lazyds.sources.archives.members import MemberIndex
from lazyds.sources.archives.report import Report
from lazyds.sources.images.classes import fit_class_map
from lazyds.sources.images.labels import Labels, classes_from
from lazyds.sources.images.saved_survey import classes_apart, survey_apart
from lazyds.sources.images.sidecars import readable_texts, texts_of
from lazyds.sources.images.survey import DecodeOptions, survey_images
from lazyds.sources.saved_index import SavedIndex
from lazyds.sources.tables.names import comparable
from lazyds.sources.tables.numbers import NUMBER, whole_number
from lazyds.sources.wording import counted, some
from lazyds.storage.local import LocalFile


@dataclass(frozen=True)
class _Classes:
    """Each image's class as a place in `names`, or -1.

    Attributes:
        origin: Where the classes come from, unless from the names of folders or tars.
        numbers: What the names spell, if they come from there and are all whole numbers.
    """

    names: list[str]
    places: Rows
    origin: str | None = None
    numbers: list[int] | None = None


def save_samples(
    workspace: Workspace,
    index: MemberIndex,
    labels: Labels | LocalFile | None,
    class_map: dict[str, int] | None,
    decoding: DecodeOptions,
    stage: SavedIndex,
) -> None:
    """Label the images of `index`, drop those that must go, and record the rest in `stage`."""
    report, label, order = Report(), index.facts["label"], index["order"]
    arrays: dict[str, Any] = {kind: index[kind] for kind in index.facts["sidecars"]}
    keep = np.ones(len(order), bool)
    skipped: dict[int, str] = {}
    classes = _Classes(index.facts["classes"], index["groups"])
    if "cls" in arrays:
        batches = np.array_split(arrays["cls"], 1 + len(order) // 65536)
        read = readable_texts if decoding.skip else texts_of
        texts: Iterable[str] = (text for batch in batches for text in read(index, batch))
        if workspace.per_file:
            texts = classes_apart(workspace, index, skip=decoding.skip)
        classes = _factored(map(str.strip, texts), "a .cls file")
    numbered = classes.numbers is not None and "cls" in arrays
    if classes.numbers is not None:
        arrays["cls"] = np.array([*classes.numbers, -1])[classes.places]
    if labels is not None:
        classes = _factored(classes_from(labels, index.names(order), report), "labels=")
    class_to_index = None
    if classes.origin or classes.names:
        class_to_index, numbers = _number(classes, class_map, report, label)
        unlabelled = np.flatnonzero(classes.places < 0)
        if len(unlabelled) and not decoding.skip:
            raise SourceError(
                f"{label} has {counted(len(unlabelled))} with no class from {classes.origin}: "
                f"{some(index.names(order[unlabelled]))}. Label them, or leave them out with "
                'on_error="skip".'
            )
        skipped = dict.fromkeys(unlabelled.tolist(), f"No class comes from {classes.origin}.")
        keep = np.array([number is not None for number in numbers] + [False])[classes.places]
        arrays["label"] = np.array([number or 0 for number in numbers] + [0])[classes.places]
    elif class_map is not None:
        raise SourceError(
            f"class_map was given, but the images in {label} have no classes: they lie in no "
            "folders. Say which class each has with labels=."
        )
    captions = [arrays[kind] for kind in ("txt", "json") if kind in arrays]
    rows, folders = np.flatnonzero(keep), None
    if workspace.per_file and decoding.surveyed:
        sizes, shrunk, bad, folders = survey_apart(workspace, index, rows, captions, decoding)
    else:
        sizes, shrunk, bad = survey_images(index, rows, captions, decoding, stage.folder)
    keep[list(bad)] = False
    _report_skipped(index, {**skipped, **bad}, report, none_left=not keep.any())
    for kind in set(arrays) & {"txt", "json"}:
        if missing := int((arrays[kind][keep] < 0).sum()):
            report.note(
                f"{kind!r} is empty for {counted(missing)} without a .{kind} file. If those files "
                "are no captions, pass sidecars=False.",
                **{f"missing_{kind}": missing},
            )
    if shrunk is not None:
        arrays["shrunk"] = shrunk
    stage.save(
        {
            "class_to_index": class_to_index,
            "arrays": list(arrays),
            "numbered_cls": numbered,
            "shrunk_folders": folders,
            "report": asdict(report),
        },
        members=order[keep],
        edges=offsets_of(sizes[keep]),
        **{name: array[keep].astype(np.int64) for name, array in arrays.items()},
    )


def _factored(texts: Iterable[str], origin: str) -> _Classes:
    found = {"": -1}
    places = np.fromiter(
        (found.setdefault(text, len(found) - 1) for text in map(comparable, texts)), np.int64
    )
    names = list(found)[1:]
    numbers = [number for name in names if (number := whole_number(name)) is not None]
    return _Classes(names, places, origin, numbers if len(numbers) == len(names) else None)


def _number(
    classes: _Classes, class_map: dict[str, int] | None, report: Report, label: str
) -> tuple[dict[str, int], list[int | None]]:
    """The class map in force, and the number of each class, or `None` for one outside it."""
    names = classes.names
    if class_map is None and classes.numbers is not None:
        return {str(number): number for number in sorted(classes.numbers)}, [*classes.numbers]
    counts = np.bincount(classes.places[classes.places >= 0], minlength=len(names)).tolist()
    if class_map is None:
        # One stray cell among numbers would otherwise make names of them, and number them anew.
        numeric = sum(n for name, n in zip(names, counts, strict=True) if NUMBER.fullmatch(name))
        if classes.origin and 2 * numeric >= sum(counts):
            odd = [name for name in names if whole_number(name) is None]
            raise SourceError(
                f"The classes that {label} gets from {classes.origin} are mostly numbers, but not "
                f"all are whole ones: {some(odd)}. Mend those, or number them all with class_map=."
            )
        ordered = natural_order(names) if classes.origin else names
        own = {name: number for number, name in enumerate(ordered)}
        return own, [own[name] for name in names]
    class_map = fit_class_map(class_map, names)
    known = {comparable(name): number for name, number in class_map.items()}
    spelt = names if classes.numbers is None else map(str, classes.numbers)
    numbers = [
        class_map.get(name, known.get(comparable(name), known.get(other)))
        for name, other in zip(names, spelt, strict=True)
    ]
    outside = Counter(
        {
            name: count
            for name, count, number in zip(names, counts, numbers, strict=True)
            if count and number is None
        }
    )
    if outside and outside.total() == sum(counts):
        as_they_are = ", or leave it out to use numbers as they are" if classes.numbers else ""
        raise SourceError(
            f"No image in {label} is in the class map: their classes are {some(names)}, and the "
            f"map has {some(class_map)}. Give a map of those names, one to a line or as a dict "
            f"such as {{{some(names[:1])}: 0, ...}}{as_they_are}."
        )
    if outside:
        report.note(
            f"Left out {counted(outside.total())} of classes outside the class map: "
            f'{some(outside)}. attrs["outside_class_map"] counts them.',
            outside_class_map=dict(outside),
        )
    return class_map, numbers


def _report_skipped(
    index: MemberIndex, reasons: dict[int, str], report: Report, *, none_left: bool
) -> None:
    if not reasons:
        return
    rows = sorted(reasons)
    names = index.names(index["order"][rows])
    if none_left:
        raise SourceError(
            f"No image in {index.facts['label']} can be used, of {some(names)}. {reasons[rows[0]]}"
        )
    report.note(
        f'Skipped {counted(len(rows))}, which attrs["skipped"] lists: {some(names)}.', skipped=names
    )
