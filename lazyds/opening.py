"""`open`: from a source, a cache or a bare path to a lazy dataset."""

import xarray as xr

from lazyds.digests import digest_json
from lazyds.files.workspace import Workspace
from lazyds.model.dataset import from_dataset, to_dataset
from lazyds.model.provenance import Known


def open(source, *, chunks="auto", cache_dir=None):
    workspace = Workspace(cache_dir)
    found = source.read(workspace)
    table = from_dataset(found) if isinstance(found, xr.Dataset) else found
    token = digest_json([repr(source), workspace.token()])
    return to_dataset(table.rooted(Known(token, token)), chunks)
