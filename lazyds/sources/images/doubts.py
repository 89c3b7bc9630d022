"""Signs that folder names gave the wrong classes, or that masks were taken for images.

They go by names alone, so that a cache gives the same warnings as its files.
"""

import os
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from lazyds.model.runs import Rows
from lazyds.sources.wording import some

# Up to this many names are all looked at. Of more, as many are, in short runs from end to end.
PROBED_NAMES = 4096
_RUN = 4
_ARCHIVES = re.compile(r"(?is).*\.(tar(\.\w+)?|t[gx]z|tbz2?|tzst|zip)/")
_SPLIT = re.compile(r"(?i)(?:seg_)?(train|test|val)(?:ing|id|idation)?(?:[_-]?(?:set|data|\d{4}))?")
_MASK_WORDS = r"masks?|seg|segs|segmentations?|segmentation(?:class|object)|gt|gtfine|trimaps?"
_MASKS = re.compile(
    rf"(?i)(?:.*[_-])?({_MASK_WORDS}|labels?|annotations?|ground_?truth)(?:[_-].*)?"
)
_IMAGES = re.compile(r"(?i)(?:.*[_-])?((?:jpeg|png)?images?|imgs?|rgb|photos?)(?:[_-].*)?")
_MASK_FILE = re.compile(rf"(?i)[._-]({_MASK_WORDS})\.(png|tiff?|gif|bmp)$")
_CONTAINER = re.compile(r"(?i)data|dataset|all|files|jpe?g|png")
_SHARD_WORD = re.compile(r"(?i)(?<![a-z])(shard|part|chunk|batch|of|train|test|val|data|images)")
_AS_IT_IS = "If the classes are right, confirm them with class_map=."


class _Name(NamedTuple):
    archives: str
    folders: tuple[str, ...]
    base: str

    @classmethod
    def of(cls, name: str) -> "_Name":
        archives = found[0] if (found := _ARCHIVES.match(name)) else ""
        *folders, base = name[len(archives) :].split("/")
        return cls(archives, tuple(folders), base)


def probed_rows(count: int) -> Rows:
    if count <= PROBED_NAMES:
        return np.arange(count)
    starts = np.linspace(0, count - _RUN, PROBED_NAMES // _RUN).astype(np.int64)
    return (starts[:, None] + np.arange(_RUN)).ravel()


def samples_call(path: str, fields: dict[str, str]) -> str:
    """The call that reads some fields, for a message. `path` is spelt as Python."""
    masks = {name: "mask" for name in fields if name == "mask"}
    return f"lazyds.Samples({path}, {fields!r}{f', kinds={masks!r}' if masks else ''})"


def mask_files(names: Sequence[str], path: str) -> Iterator[str]:
    """Masks that are named after their images, such as `1.seg.png` or `1_mask.png`."""
    stems = {os.path.splitext(name)[0]: name for name in names}
    for name in names:
        if (ending := _MASK_FILE.search(name)) and (image := stems.get(name[: ending.start()])):
            fields = {"image": f"*{image[ending.start() :]}", "mask": f"*{ending[0]}"}
            yield (
                f"Files such as {some([name])} look like masks, but each is a sample of its own, "
                f"and loses its ids. Pair them with {samples_call(path, fields)}. If they are "
                "images, name the endings to read with suffixes=."
            )
            return


def wrong_classes(
    names: Sequence[str], classes: Sequence[str], path: str, *, has_captions: bool
) -> Iterator[str]:
    """What looks wrong with classes that came from the names of folders or archives."""
    parsed = list(map(_Name.of, names))
    splits = _splits(names)
    if "" in classes:
        yield (
            "Some images lie beside the class folders. As in timm they form the class '', whose "
            "number is 0. Move them, or leave them out with class_map=."
        )
    if splits:
        yield (
            f"The images of {some(list(splits))} are pooled, and those look like splits. Name one "
            "of them as the path, or choose its samples with lazyds.select(ds, "
            f"ds.name.str.startswith({next(iter(splits.values()))!r})). {_AS_IT_IS}"
        )
    if fields := _mask_folders(parsed):
        yield (
            f"The classes are {some(classes)}, as in timm, but those look like images and their "
            f"masks. Pair them with {samples_call(path, fields)}. {_AS_IT_IS}"
        )
    elif _are_shards(parsed, classes, has_captions):
        yield (
            f"The classes are {some(classes)}, as in timm, but those look like the names of "
            f"shards. If they are, pass labelling=None. {_AS_IT_IS}"
        )
    elif merged := _merged_folders(parsed, classes):
        yield (
            f"The folders {some(merged)} are one class, as in timm, since their last names are "
            f'equal. To tell them apart, pass labelling="path". {_AS_IT_IS}'
        )
    elif len(classes) == 1 and any(p.fullmatch(classes[0]) for p in (_IMAGES, _SPLIT, _CONTAINER)):
        yield (
            f"All images have the class {some(classes)}, as in timm, which looks like no class. "
            f"Give the true ones with labels=, or pass labelling=None. {_AS_IT_IS}"
        )


def _splits(names: Iterable[str]) -> dict[str, str]:
    """The first folders or archives side by side that are different splits, and their paths."""
    beside: dict[str, dict[str, tuple[str, str]]] = {}
    for folder in dict.fromkeys(name.rpartition("/")[0] for name in names):
        above = ""
        for part in folder.split("/"):
            if split := _SPLIT.fullmatch(part.partition(".")[0]):
                beside.setdefault(above, {}).setdefault(split[1].lower(), (part, f"{above}{part}/"))
            above += f"{part}/"
    return next((dict(found.values()) for found in beside.values() if len(found) > 1), {})


def _mask_folders(names: Sequence[_Name]) -> dict[str, str] | None:
    """The patterns of a folder or an archive of images, and one of masks beside it."""
    masks: dict[tuple[str, ...], _Name] = {}
    images: dict[tuple[str, ...], _Name] = {}
    for name in names:
        if name.folders:
            word = name.folders[-1]
        else:
            # A pattern names an archive as it does a folder.
            name = name._replace(folders=tuple(name.archives.rstrip("/").split("/")))
            word = name.folders[-1].partition(".")[0]
        if _MASKS.fullmatch(word):
            masks.setdefault(name.folders[:-1], name)
        elif _IMAGES.fullmatch(word):
            images.setdefault(name.folders[:-1], name)
    if not (parents := [parent for parent in images if parent in masks]):
        return None
    above = parents[0] if len(parents) == 1 else ("*",)
    return {
        field: "/".join([*above, name.folders[-1], f"*{os.path.splitext(name.base)[1]}"])
        for field, name in [("image", images[parents[0]]), ("mask", masks[parents[0]])]
    }


def _are_shards(names: Sequence[_Name], classes: Sequence[str], has_captions: bool) -> bool:
    """Numbered classes are common too, so it takes more than numbers."""
    texts = {re.sub(r"\d+", "0", name) for name in classes}
    runs = [re.findall(r"\d{1,18}", name) for name in classes]
    if len(texts) > 1 or not runs[0] or re.fullmatch(r"n\d{8}", classes[0]):
        return False
    if len(classes) > 1 and _SHARD_WORD.search(classes[0]):
        return True
    numbers = [int(run[-1]) for run in runs]
    is_series = numbers[0] <= 1 and len({b - a for a, b in pairwise(numbers)}) <= 1
    if not is_series or len(runs[0][-1]) < 3:
        return False
    # img2dataset and FFHQ number the files through, and name each folder after its first.
    return has_captions or all(
        not name.folders
        or re.fullmatch(rf"{re.escape(name.folders[-1][:2])}\d{{3,}}\.\w+", name.base)
        for name in names
    )


def _merged_folders(names: Sequence[_Name], classes: Sequence[str]) -> list[str]:
    """Different folders that give one class, other than in different splits or archives."""
    known, by_class = set(classes), dict[str, dict[tuple[str, ...], str]]()
    for folders in dict.fromkeys(name.folders for name in names):
        # A class that is the top folder came by torchvision's rule, which is meant to merge.
        if folders and folders[-1] in known and known.isdisjoint(folders[:-1][:1]):
            above = tuple(part for part in folders if not _SPLIT.fullmatch(part))
            by_class.setdefault(folders[-1], {}).setdefault(above, "/".join(folders))
    return next((list(found.values()) for found in by_class.values() if len(found) > 1), [])
