"""The listing of several archives, put together from one that is saved for each."""

from array import array
from collections.abc import Sequence
from dataclasses import asdict
from functools import partial
from typing import Any

import numpy as np

from lazyds.fetch.workspace import Workspace
from lazyds.sources.archives.listing import Archive, Listing, MemberFilter, Scope
from lazyds.sources.archives.members import archives_key
from lazyds.sources.archives.report import Report
from lazyds.sources.saved_index import SavedIndex

# Raise this when what a stage holds changes, so that old ones are not read.
VERSION = 1


def list_archives(workspace: Workspace, listing: Listing, archives: Sequence[Archive]) -> None:
    """`listing.add_archives`. For a per-file cache, it scans only those that it has not seen."""
    if not workspace.per_file:
        listing.add_archives(archives)
        return
    for number, archive in enumerate(archives):
        key = ["listing", VERSION, archives_key([archive]), archive.stem, listing.wanted]
        save = partial(_save, listing.wanted, archive)
        name = archive.file.label.rpartition("/")[2]
        _add(listing, number, SavedIndex.made(workspace, "index", name, key, save))


def _save(wanted: MemberFilter, archive: Archive, saved: SavedIndex) -> None:
    listing = Listing(wanted)
    listing.add_archives([archive])
    facts = {
        "scopes": listing.scopes,
        "others": listing.others,
        "examples": listing.examples,
        "unread": [(scope, name.hex()) for scope, name in listing.unread],
        "report": asdict(listing.report),
    }
    numbers = [listing.edges[1:], listing.places, listing.sizes, listing.scope_ids, listing.kinds]
    utf8 = np.frombuffer(listing.utf8, np.uint8)
    saved.save(facts, utf8=utf8, numbers=np.array(numbers), packings=listing.packing_rows())


def _add(listing: Listing, number: int, saved: SavedIndex) -> None:
    """Add one archive's members after those that the listing has."""
    facts, first_scope = saved.facts, len(listing.scopes)
    if len(saved["packings"]):
        missing = listing.missing_packings()
        _extend(listing.packings, np.concatenate([np.zeros(missing, int), saved["packings"].flat]))
    edges, places, sizes, scope_ids, kinds = saved["numbers"].astype(np.int64)
    _extend(listing.edges, edges + len(listing.utf8))
    _extend(listing.places, places)
    _extend(listing.sizes, sizes)
    _extend(listing.scope_ids, scope_ids + first_scope)
    _extend(listing.kinds, kinds)
    listing.utf8 += saved["utf8"].tobytes()
    for scope in map(Scope._make, facts["scopes"]):
        listing.scopes.append(scope._replace(file=number, rank=first_scope + scope.rank))
    listing.others += facts["others"]
    listing.examples = (listing.examples + facts["examples"])[:3]
    for scope, name in facts["unread"]:
        listing.note_unread(first_scope + scope, bytes.fromhex(name))
    listing.report.add(Report(**facts["report"]))
    saved.release()


def _extend(numbers: "array[int]", more: Any) -> None:
    numbers.frombytes(more.astype(numbers.typecode).tobytes())
