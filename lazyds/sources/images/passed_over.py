"""Files that say something about the images, and that `Images` does not read."""

import os
import re
from bisect import bisect_left
from collections.abc import Iterator
from itertools import islice
from typing import Any

import numpy as np

from lazyds.sources.archives.listing import IMAGE, SIDECARS, SUFFIXES, Listing
from lazyds.sources.archives.tar import member_text
from lazyds.sources.images.doubts import samples_call
from lazyds.sources.images.sidecars import sidecar_stems
from lazyds.sources.wording import some

_TABLE = re.compile(rb"(.*/)?metadata\.(jsonl|csv|parquet)")
_FIELD_NAMES = {"cls": "label", "txt": "text", "seg.png": "mask", "mask.png": "mask"}
# More files than this with one beginning are no sample, but a series such as `cat.1.jpg`.
_MOST_FIELDS = 32
_PROBED_SIDECARS = 8


def find_passed_over(listing: Listing) -> dict[str, Any]:
    """A table of metadata, and one sample that has unread fields, as JSON values."""
    found: dict[str, Any] = {}
    if not listing.wanted.sidecars:
        return found
    for scope, name in listing.unread:
        if _TABLE.fullmatch(name):
            found["table"] = [listing.scopes[scope].prefix, member_text(name)]
            break
    sidecars = np.flatnonzero(np.asarray(listing.kinds) != IMAGE)[:_PROBED_SIDECARS].tolist()
    for scope, name in listing.unread + [(listing.scope_ids[n], listing.name(n)) for n in sidecars]:
        if sample := _sample_of(listing, scope, name):
            return found | {"sample": sample}
    return found


def _sample_of(listing: Listing, scope: int, name: bytes) -> dict[str, Any] | None:
    """The endings of the files that begin as `name` and an image do, if some are not read."""
    stem = name
    while b"." in stem.rpartition(b"/")[2]:
        stem = stem.rpartition(b".")[0]
        members = list(islice(_beginning_with(listing, scope, stem + b"."), _MOST_FIELDS + 1))
        images = [listing.name(each) for each in members if listing.kinds[each] == IMAGE]
        if len(members) > _MOST_FIELDS:
            return None
        if images:
            break
    else:
        return None
    others = [listing.name(each) for each in members if listing.kinds[each] != IMAGE]
    others += [n for place, n in listing.unread if place == scope and n.startswith(stem + b".")]
    # Images that `suffixes` leaves out were left out on purpose.
    unread = [
        each
        for each in others
        if not _is_sidecar(each, images) and not member_text(each).lower().endswith(SUFFIXES)
    ]
    # `1.input.jpg` is a field of sample 1, but `cat.1.jpg` is no field of `cat.2.xml`.
    endings = [member_text(each[len(stem) + 1 :]) for each in images + others]
    if not unread or any(each.partition(".")[0].isdigit() for each in endings):
        return None
    return {"unread": list(map(member_text, unread)), "endings": list(dict.fromkeys(endings))}


def _beginning_with(listing: Listing, scope: int, start: bytes) -> Iterator[int]:
    """Members by the start of their names. One search in C spares a loop over a million."""
    at = -1
    while (at := listing.utf8.find(start, at + 1)) >= 0:
        member = bisect_left(listing.edges, at)
        if listing.edges[member] == at and listing.scope_ids[member] == scope:
            yield member


def _is_sidecar(name: bytes, images: list[bytes]) -> bool:
    stem, _, suffix = name.rpartition(b".")
    is_paired = any(stem in sidecar_stems(image) for image in images)
    return is_paired and member_text(suffix.lower()) in SIDECARS


def passed_over_doubts(
    found: dict[str, Any], path: str, root: str, *, labelled: bool
) -> Iterator[str]:
    """The warnings for what `find_passed_over` gave.

    Args:
        path: The source's path, spelt as Python.
        root: The folder, the archive, or the folder that holds the archives.
        labelled: Whether `labels` was given, which may well be that table.
    """
    if "table" in found and not labelled:
        prefix, name = found["table"]
        start, place = ("Add", f"{root}/{name}")
        if prefix or not os.path.isdir(root):
            start, place = "Extract it, and add", name
        yield (
            f"{some([prefix + name])} is passed over. {start} its columns with lazyds.join("
            f"lazyds.open(lazyds.Images({path}, sidecars=False)), {place!r}, on='file_name'), or "
            "leave it out with sidecars=False."
        )
    if sample := found.get("sample"):
        first, *others = sample["endings"]
        fields = {"image": f"*.{first}"}
        for ending in others:
            field = _FIELD_NAMES.get(ending, re.sub(r"\W", "_", ending))
            fields[f"{field}_" if field in (*fields, "name", "sample") else field] = f"*.{ending}"
        yield (
            f"Files that are named after images, such as {some(sample['unread'])}, are passed "
            f"over. Read them with {samples_call(path, fields)}, or leave them out with "
            "sidecars=False."
        )
