"""What is learnt by reading images and sidecars, saved for each archive of a per-file cache."""

from collections.abc import Sequence
from dataclasses import asdict

import numpy as np

from lazyds.fetch.workspace import Workspace
from lazyds.model.runs import Rows
from lazyds.sources.archives.division import read_apart, saved_apart
from lazyds.sources.archives.members import MemberIndex
from lazyds.sources.images.sidecars import readable_texts, texts_of
from lazyds.sources.images.survey import OFFSET_BITS, DecodeOptions, survey_images
from lazyds.sources.saved_index import SavedIndex


def classes_apart(workspace: Workspace, index: MemberIndex, *, skip: bool) -> list[str]:
    """What each image's `.cls` file says."""
    members = [index["order"], sidecars := index["cls"]]
    read = readable_texts if skip else texts_of
    return read_apart(
        workspace, index, members, ["cls", skip], lambda at: list(read(index, sidecars[at]))
    )


def survey_apart(
    workspace: Workspace,
    index: MemberIndex,
    rows: Rows,
    captions: Sequence[Rows],
    decoding: DecodeOptions,
) -> tuple[Rows, Rows | None, dict[int, str], list[str]]:
    """What `survey_images` gives, and the folders of the files of shrunk images.

    The bits of an offset above `OFFSET_BITS` say which of those it is in.
    """

    def save(at: Rows, saved: SavedIndex) -> None:
        sizes, shrunk, bad = survey_images(index, own := rows[at], captions, decoding, saved.folder)
        reasons = [(int(np.searchsorted(own, row)), why) for row, why in bad.items()]
        offsets = np.full(len(own), -1) if shrunk is None else shrunk[own]
        saved.save(reasons, sizes=sizes[own], offsets=offsets)

    order, folders, bad = index["order"], list[str](), dict[int, str]()
    sizes, shrunk = index["sizes"][order], np.full(len(order), -1)
    members = [each[rows] for each in (order, *captions)]
    for at, saved in saved_apart(workspace, index, members, asdict(decoding), save):
        own, offsets = rows[at], saved["offsets"]
        sizes[own] = saved["sizes"]
        shrunk[own] = np.where(offsets < 0, -1, offsets + (len(folders) << OFFSET_BITS))
        bad |= {int(own[place]): why for place, why in saved.facts}
        folders.append(str(saved.folder))
    return sizes, None if decoding.max_side is None else shrunk, bad, folders
