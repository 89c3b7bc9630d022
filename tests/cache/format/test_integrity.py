"""Changed bytes in a cache's `zarr.json` are refused, or change nothing that is read."""

import json
import random
import re
import shutil
import string

import numpy as np
import pytest
import xarray as xr

import lazyds
from lazyds.cache.format.attrs import tagged
from lazyds.cache.format.integrity import DIGEST
from lazyds.cache.format.metadata import with_digest
from lazyds.cache.read.finished_build import FinishedBuild, NewerFormatError
from lazyds.model.table import CACHE_ATTRS
from lazyds.storage.store import LocalStore
from tests.making import numbered, where
from tests.test_format_1 import FOLDER, KINDS, entry


def copy_of(kind, folder):
    (build,) = (path for path in entry(kind).iterdir() if path.is_dir())
    return shutil.copytree(build, folder / "build")


def seen(build, *, root_attrs):
    stored = FinishedBuild(LocalStore(str(build)))
    if stored.missing_shards():
        raise lazyds.CacheError("materialize would build it again")
    table = stored.table()
    found = {name: (column.dtype, column.load().tolist()) for name, column in table.columns()}
    fields = {name: (f.dims, f.is_coord, tagged(f.attrs)) for name, f in table.fields.items()}
    own = {name: table.attrs[name] for name in CACHE_ATTRS[:1]}
    return found, fields, tagged(table.attrs if root_attrs else own)


def changes(content, count):
    """Mostly a digit for a digit and a letter for a letter, since those leave it valid JSON."""
    rng = random.Random(0)
    places = [at for at, byte in enumerate(content) if not chr(byte).isspace()]
    for at in rng.sample(places, count):
        alike = string.digits if chr(content[at]).isdigit() else string.ascii_lowercase
        byte = ord(rng.choice(alike)) if rng.random() < 0.7 else rng.randrange(256)
        yield content[:at] + bytes([byte]) + content[at + 1 :]


@pytest.mark.parametrize("released", [False, True])
@pytest.mark.parametrize("kind", KINDS)
def test_a_changed_byte_never_gives_other_data(kind, released, tmp_path):
    build = copy_of(kind, tmp_path)
    if not released:
        compression = "zstd" if kind == "compressed" else None
        build = where(lazyds.materialize(lazyds.open(build), compression=compression))
    # A released build records the plain attrs of its root only once.
    expected, path, refused = seen(build, root_attrs=not released), build / "zarr.json", 0
    for content in changes(path.read_bytes(), 300):
        path.write_bytes(content)
        try:
            assert seen(build, root_attrs=not released) == expected
        except lazyds.CacheError as error:
            assert not isinstance(error, NewerFormatError)
            refused += 1
    assert refused > 250


EDITS = {
    "shards lost": (r'"shards"', '"shardr"'),
    "another dtype": (r'"float32"', '"int32"'),
    "fewer rows": (r'("shape": \[\s*\d)\d', r"\g<1>1"),
    "a later format": (r'"format": 1', '"format": 2'),
    "a field renamed": (r'"lineage"', '"lineagd"'),
    "a shard's size": (r'("shards": \[\s*\[\s*"\w+",\s*)', r"\g<1>1"),
}
DIGEST_EDITS = {
    "digest renamed": (DIGEST, DIGEST[:-1] + "s"),
    "digest changed": (f'{DIGEST}": ".', f'{DIGEST}": "x'),
    "digest emptied": (f'{DIGEST}": "\\w+"', f'{DIGEST}": null'),
    "root attr": ('"owl": 2', '"owl": 3'),
}


def edit(build, pattern, new):
    path = build / "zarr.json"
    text, count = re.subn(pattern, new, path.read_text(), count=1)
    assert count
    path.write_text(text)


@pytest.mark.parametrize("name", EDITS | DIGEST_EDITS)
def test_damage_is_an_error_to_open_and_verify_and_is_rebuilt(name):
    ds = xr.Dataset({"x": ("sample", np.arange(30, dtype="f4"))}, attrs={"classes": {"owl": 2}})
    build = where(lazyds.materialize(ds))
    edit(build, *(EDITS | DIGEST_EDITS)[name])
    for call in (lazyds.open, lazyds.verify):
        with pytest.raises(lazyds.CacheError, match=r"zarr\.json is damaged.*force=True"):
            call(build)
    again = lazyds.materialize(ds)
    assert where(again) != build and again.equals(ds) and again.classes == {"owl": 2}


@pytest.mark.parametrize("name", EDITS)
def test_a_damaged_released_cache_is_no_hit(name, cache_dir):
    shutil.copytree(FOLDER, cache_dir, dirs_exist_ok=True)
    (declared,) = lazyds.open(entry("fixed")).attrs["sources"]
    gone = lazyds.HDF5(declared["name"], checksum=declared["checksum"])
    edit(where(lazyds.materialize(gone, shard_bytes=150)), *EDITS[name])
    # It goes to build it again, and so to the source.
    with pytest.raises(lazyds.MissingFileError):
        lazyds.materialize(gone, shard_bytes=150)


def test_the_digest_is_of_values_and_not_of_their_spelling(tmp_path):
    path = where(lazyds.materialize(numbered(tmp_path / "a.h5"))) / "zarr.json"
    document = json.loads(path.read_bytes())
    path.write_text(json.dumps(document, sort_keys=True))
    lazyds.verify(path.parent)
    digest = document["attributes"]["lazyds"].pop(DIGEST)
    assert digest.encode() in with_digest(json.dumps(document).encode())
