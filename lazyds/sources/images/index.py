"""The saved index of a set of images: its members, and their order, classes and sidecars.

Beside what `MemberIndex` reads, it has arrays in sample order: `order` (each image's member),
`groups` (its place in `facts["classes"]`, or -1) and one for each kind of sidecar found.
"""

from collections import Counter
from dataclasses import asdict

import numpy as np

from lazyds.digests import digest_json
from lazyds.errors import SourceError
from lazyds.fetch.in_place import SourceFile
from lazyds.fetch.locate import natural_order
from lazyds.fetch.workspace import Workspace
from lazyds.model.runs import Rows
from lazyds.sources.archives.inputs import Archives, Folder
from lazyds.sources.archives.listing import IMAGE, Archive, Listing
from lazyds.sources.archives.members import MemberIndex, archives_key
from lazyds.sources.archives.saved_listing import list_archives
from lazyds.sources.archives.sorting import sort_key
from lazyds.sources.archives.tar import member_text
from lazyds.sources.images.passed_over import find_passed_over
from lazyds.sources.images.sidecars import pair_sidecars
from lazyds.sources.wording import counted, some

# Raise this when what a stage holds changes, so that old ones are not read.
VERSION = 3


def open_index(
    workspace: Workspace, inputs: Archives | Folder, labelling: str | None
) -> MemberIndex:
    """The index of what `inputs` holds now."""
    listing = inputs.listing
    archives: list[Archive] = []
    if isinstance(inputs, Folder):
        state: object = [inputs.state(), listing.report.left_out]
    elif labelling == "torchvision":
        raise SourceError(
            f'labelling="torchvision" is for folders of images, but {inputs.label} is packed. '
            "Leave it out, and number the classes as you like with class_map=."
        )
    else:
        archives = inputs.fetch(workspace)
        state = archives_key(archives)

    key = digest_json([VERSION, state, listing.wanted, labelling])
    files = [each.file for each in archives]

    def save(index: MemberIndex) -> None:
        if archives:
            list_archives(workspace, listing, archives)
        _save(index, key, listing, files, inputs.label, labelling)

    return MemberIndex.made(workspace, "index", inputs.name, key, save).reading(files)


def _save(
    index: MemberIndex,
    key: str,
    listing: Listing,
    files: list[SourceFile],
    label: str,
    labelling: str | None,
) -> None:
    images = np.flatnonzero(np.asarray(listing.kinds) == IMAGE)
    if labelling == "torchvision":
        order = _torchvision_order(listing, images)
    else:
        order = _natural_order(listing, images)
    if not len(order):
        raise _no_images(listing, label)
    _report_duplicates(listing, order)
    sidecars = pair_sidecars(listing, order)
    if labelling == "torchvision":
        classes, groups = _top_folders(listing, order)
    elif labelling is not None:
        whole = labelling == "path"
        classes, groups = _nearest_folders(listing, order, stems=not sidecars, whole=whole)
    else:
        classes, groups = [], np.full(len(order), -1)
    facts = {
        "key": key,
        "classes": classes,
        "sidecars": list(sidecars),
        "passed_over": find_passed_over(listing) if files else {},
        "report": asdict(listing.report),
    }
    index.save_listing(
        listing, files, label, facts, order=order, groups=groups.astype(np.int32), **sidecars
    )


def _natural_order(listing: Listing, images: Rows) -> Rows:
    """timm's: by the path inside the innermost tar, and then by which tar that is."""
    ranks = np.array([scope.rank for scope in listing.scopes])
    images = images[np.argsort(ranks[np.asarray(listing.scope_ids)[images]], kind="stable")]
    keys = np.empty(len(images), object)
    last, last_key = "", ""
    for row, member in enumerate(images.data):
        folder, slash, base = listing.name(member).decode(errors="surrogateescape").rpartition("/")
        if folder != last:
            last, last_key = folder, sort_key(folder + slash)
        keys[row] = last_key + sort_key(base)
    return images[np.argsort(keys, kind="stable")]


def _torchvision_order(listing: Listing, images: Rows) -> Rows:
    """By class, folder and file name, each as a plain string. An image needs a class folder."""
    keys = {}
    for member in images.data:
        name = listing.name(member)
        folder, _, base = name.decode(errors="surrogateescape").rpartition("/")
        if folder:
            keys[member] = f"{folder.partition('/')[0]}\0{folder}\0{base}"
        else:
            listing.report.leave_out("loose", member_text(name))
    return np.array(sorted(keys, key=keys.__getitem__), np.int64)


def _top_folders(listing: Listing, order: Rows) -> tuple[list[str], Rows]:
    tops = [member_text(listing.name(member).partition(b"/")[0]) for member in order.data]
    places = {name: place for place, name in enumerate(sorted({*listing.folders, *tops}))}
    return list(places), np.array([places[top] for top in tops], np.int64)


def _nearest_folders(
    listing: Listing, order: Rows, *, stems: bool, whole: bool
) -> tuple[list[str], Rows]:
    """timm's: the folder that an image is directly in, or else the stem of its tar.

    Tars whose images have sidecars are WebDataset shards, whose names say nothing of a class.
    With `whole`, a folder goes by its path and not by its last name.
    """
    found: dict[str, int] = {}
    groups = np.empty(len(order), np.int64)
    for row, member in enumerate(order.data):
        folder = listing.name(member).rpartition(b"/")[0]
        name = member_text(folder if whole else folder.rpartition(b"/")[2])
        if not name and stems:
            name = listing.scopes[listing.scope_ids[member]].stem
        groups[row] = found.setdefault(name, len(found))
    if set(found) == {""}:
        return [], np.full(len(order), -1)
    classes = natural_order(found)
    return classes, np.argsort([found[name] for name in classes])[groups]


def _report_duplicates(listing: Listing, order: Rows) -> None:
    # Neighbours first by hash, so that a million names need not be held as objects.
    hashes = np.fromiter((hash(listing.name(member)) for member in order.data), np.int64)
    hashes ^= np.asarray(listing.scope_ids)[order]
    _, which, counts = np.unique(hashes, return_inverse=True, return_counts=True)
    suspects = Counter(
        listing.scopes[listing.scope_ids[member]].prefix + member_text(listing.name(member))
        for member in order[counts[which] > 1].data
    )
    if twice := [name for name, count in suspects.items() if count > 1]:
        listing.report.note(
            f"Some names occur more than once ({some(twice)}), and each copy is a sample. If later "
            "copies replace earlier ones, extract the tar and name the folder.",
            duplicate_names=twice,
        )


def _no_images(listing: Listing, label: str) -> SourceError:
    count = listing.others + len(listing.kinds)
    examples = listing.examples or [member_text(listing.name(0)) for _ in listing.kinds[:1]]
    found = (
        f"only {counted(count, 'other file')}, such as {some(examples)}"
        if count
        else "and no files"
    )
    suffixes = " ".join(listing.wanted.suffixes)
    return SourceError(
        " ".join(
            [
                f"{label} holds no images, {found}.",
                *listing.report.sentences(),
                f"Images are the files that are not hidden and end in {suffixes}. Check the path, "
                "or give other endings with suffixes=. Several HDF5 files take a glob: 'dir/*.h5'.",
            ]
        )
    )
