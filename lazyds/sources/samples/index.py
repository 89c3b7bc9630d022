"""The saved list of the files that `Samples` chooses from."""

from dataclasses import asdict

from lazyds.digests import digest_json
from lazyds.fetch.workspace import Workspace
from lazyds.sources.archives.inputs import Archives, Folder
from lazyds.sources.archives.members import MemberIndex, archives_key
from lazyds.sources.archives.saved_listing import list_archives

# Raise this when what a stage holds changes, so that old ones are not read.
VERSION = 2


def open_members(workspace: Workspace, inputs: Archives | Folder) -> MemberIndex:
    """The index of what `inputs` holds now. Other patterns with the same suffixes share it."""
    listing = inputs.listing
    archives = [] if isinstance(inputs, Folder) else inputs.fetch(workspace)
    if isinstance(inputs, Folder):
        state: object = [inputs.state(), listing.report.left_out, listing.examples]
    else:
        state = archives_key(archives)
    key = digest_json(["Samples", VERSION, state, listing.wanted])
    files = [each.file for each in archives]

    def save(index: MemberIndex) -> None:
        if archives:
            list_archives(workspace, listing, archives)
        facts = {"key": key, "other_files": listing.examples, "report": asdict(listing.report)}
        index.save_listing(listing, files, inputs.label, facts)

    return MemberIndex.made(workspace, "index", inputs.name, key, save).reading(files)
