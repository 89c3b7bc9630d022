"""The `.cls`, `.txt` and `.json` files that belong to images."""

from collections.abc import Iterator

import numpy as np

from lazyds.errors import SourceError
from lazyds.model.runs import Rows, group_by
from lazyds.progress import printable
from lazyds.sources.archives.listing import SIDECARS, Listing
from lazyds.sources.archives.members import MemberIndex
from lazyds.sources.archives.tar import member_text
from lazyds.sources.archives.zip_reading import BadMemberError
from lazyds.sources.wording import some


def pair_sidecars(listing: Listing, images: Rows) -> dict[str, Rows]:
    """For each kind of sidecar that any image has, each image's member of that kind, or -1."""
    kinds, scopes = np.asarray(listing.kinds), np.asarray(listing.scope_ids).astype(np.int64)
    paired = {}
    for kind, suffix in enumerate(SIDECARS, 1):
        candidates = np.flatnonzero(kinds == kind)
        if not len(candidates):
            continue
        by_scope = {scope: candidates[at] for scope, at in group_by(scopes[candidates])}
        found = np.full(len(images), -1)
        for scope, rows in group_by(scopes[images]):
            if scope in by_scope:
                found[rows] = list(_pair(listing, images[rows], by_scope[scope]))
        if (found >= 0).any():
            paired[suffix] = found
            _report_shared(listing, found)
    return paired


def sidecar_stems(image: bytes) -> tuple[bytes, bytes, bytes]:
    """`a.1.jpg` takes `a.1.cls`, else `a.1.jpg.cls`, else `a.cls` as in WebDataset."""
    folder, slash, base = image.rpartition(b"/")
    return image.rpartition(b".")[0], image, folder + slash + base.partition(b".")[0]


def _pair(listing: Listing, images: Rows, candidates: Rows) -> Iterator[int]:
    """Copies of one name pair off in the order in which they are stored."""
    first: dict[bytes, int] = {}
    following: dict[int, int] = {}
    for member in candidates[::-1].tolist():
        stem = listing.name(member).rpartition(b".")[0]
        if stem in first:
            following[member] = first[stem]
        first[stem] = member
    taken: dict[bytes, int] = {}
    for image in images.data:
        name = listing.name(image)
        member = next((first[stem] for stem in sidecar_stems(name) if stem in first), -1)
        if member in following:
            member = taken[name] = (
                following.get(taken[name], taken[name]) if name in taken else member
            )
        yield member


def _report_shared(listing: Listing, found: Rows) -> None:
    members, counts = np.unique(found[found >= 0], return_counts=True)
    if shared := [member_text(listing.name(member)) for member in members[counts > 1].tolist()]:
        listing.report.note(
            f"Several images share one sidecar ({some(shared)}), and each is a sample. If some are "
            'masks or other views, choose one kind with suffixes=, such as suffixes=[".jpg"].'
        )


def texts_of(index: MemberIndex, members: Rows) -> list[str]:
    """The text of some sidecars. A member of -1 gives empty text."""
    texts = [""] * len(members)
    present = np.flatnonzero(members >= 0)
    for row, data in zip(present.tolist(), index.read_each(members[present]), strict=True):
        try:
            texts[row] = str(data, "utf-8-sig")
        except UnicodeDecodeError as error:
            raise BadSidecarError(
                f"{printable(index.described(members[row : row + 1])[0])} is not UTF-8 text (byte "
                f"{error.start}). Save it as UTF-8, or leave sidecars out with sidecars=False."
            ) from None
    return texts


def readable_texts(index: MemberIndex, members: Rows) -> list[str]:
    """Like `texts_of`, but a sidecar that is damaged, or is not text, gives empty text."""
    try:
        return texts_of(index, members)
    except (BadMemberError, BadSidecarError):
        if len(members) == 1:
            return [""]
    return [text for half in np.array_split(members, 2) for text in readable_texts(index, half)]


class BadSidecarError(SourceError):
    """A sidecar is not text."""
