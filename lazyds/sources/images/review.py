"""The warnings of `Images` that come again on a cache hit, when no archive is opened."""

from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

from lazyds.fetch.locate import File
from lazyds.fetch.workspace import Workspace
from lazyds.model.table import Table
from lazyds.sources.archives.inputs import Archives, Folder
from lazyds.sources.archives.members import MemberIndex
from lazyds.sources.images.doubts import PROBED_NAMES, mask_files, probed_rows, wrong_classes
from lazyds.sources.images.index import VERSION
from lazyds.sources.images.passed_over import find_passed_over
from lazyds.storage.urls import is_url


class Findings(NamedTuple):
    """What a review needs of the files, as JSON values.

    Attributes:
        state: Changes when the files do.
        passed_over: What `find_passed_over` gave, if the files were ever listed on this machine.
    """

    name: str
    label: str
    state: Any
    passed_over: dict[str, Any]


def findings_of(
    workspace: Workspace, inputs: Archives | Folder, index: MemberIndex | None = None
) -> Findings:
    if isinstance(inputs, Folder):
        return Findings(inputs.name, inputs.label, inputs.state(), find_passed_over(inputs.listing))
    state = [VERSION, inputs.listing.wanted, [_state(workspace, each) for each in inputs.files]]
    where = "passed-over", inputs.name, state
    found: Any = index.facts["passed_over"] if index else workspace.recall(*where)
    if index and found:
        workspace.remember(*where, lambda: found)
    return Findings(inputs.name, inputs.label, state, found or {})


def _state(workspace: Workspace, file: File) -> object:
    """What changes with a file that was identified or fetched. It takes no hashing."""
    if file.declared or is_url(file.location):
        return [file.label, workspace.digest(file).checksum]
    return [file.label, workspace.seen[file.location].stamp]


def name_doubts(
    workspace: Workspace,
    table: Table,
    findings: Findings,
    path: str,
    *,
    doubt_masks: bool,
    doubt_classes: bool,
) -> list[str]:
    """What the images' names suggest. For a large set it is remembered, to keep hits cheap."""
    classes = list(table.attrs.get("class_to_index", ())) if doubt_classes else []

    def doubts() -> Iterator[str]:
        names = table.fields["name"].column.take(probed_rows(len(table))).tolist()
        if doubt_masks:
            yield from mask_files(names, path)
        if classes:
            has_captions = "txt" in table.fields or "json" in table.fields
            yield from wrong_classes(names, classes, path, has_captions=has_captions)

    if len(table) <= PROBED_NAMES:
        return list(doubts())
    key = [findings.state, len(table), path, classes, doubt_masks]
    return workspace.remember("doubts", findings.name, key, partial(list, doubts()))
