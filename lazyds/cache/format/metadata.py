"""Writing a cache's Zarr metadata, which is what makes a folder of shards a cache."""

import datetime
import hashlib
import json
import re
import sys
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

from lazyds.cache.format.attrs import to_stored
from lazyds.cache.format.integrity import with_digest
from lazyds.cache.format.layout import ShardLayout
from lazyds.cache.format.manifest import MANIFEST, Manifest
from lazyds.cache.format.shards import ZSTD_LEVEL, ShardInfo
from lazyds.convert.dataset import all_fields
from lazyds.errors import DatasetError
from lazyds.model.arrays import ConstantColumn
from lazyds.model.table import CACHE_ATTRS, Field, Table
from lazyds.progress import shortened
from lazyds.storage.store import TEMPORARY_SUFFIX, Store, write

FORMAT = 1
METADATA = "zarr.json"
# The folder in a build that holds what is not yet in shards.
STAGING = f"blocks{TEMPORARY_SUFFIX}"
# What nearly every file system allows a folder's name.
_MOST_NAME_BYTES = 255
_NOT_ON_WINDOWS = re.compile(r'(?is)[<>:"|?*\x01-\x1f]|[. ]$|^(con|prn|aux|nul|com\d|lpt\d)(\.|$)')


def check_storable(table: Table) -> None:
    """Refuse, before any work, what Zarr has no place for."""
    for name, each in all_fields(table).items():
        if cause := _unfit_name(name):
            raise DatasetError(
                f"{shortened(repr(name), 80)} cannot name a Zarr array: {cause}. Rename the "
                "variable with ds.rename, or in a source with keys={'new_name': 'path/in/file'}."
            )
        dtype = each.column.dtype
        if dtype.kind not in "biufcmMT" or dtype.char in "gG":
            raise DatasetError(
                f"{name!r} has dtype {dtype}, which Zarr has no registered type for. Convert it "
                "with astype, give each field a variable of its own, or drop it."
            )


def _unfit_name(name: str) -> str | None:
    """Why a variable cannot have a folder of its name, if it cannot."""
    # Some file systems ignore case.
    if name.lower() in ("", ".", "..", METADATA, STAGING):
        return "a cache uses that name itself"
    if found := re.search(r"[/\\\0\ud800-\udfff]", name):
        return f"it holds {found[0]!r}"
    if len(name.encode()) > _MOST_NAME_BYTES:
        return f"it is longer than {_MOST_NAME_BYTES} bytes"
    on_windows = sys.platform == "win32"
    return "Windows allows no such folder" if on_windows and _NOT_ON_WINDOWS.search(name) else None


def content_checksum(
    arrays: Mapping[str, tuple[Sequence[str], ShardLayout, Sequence[ShardInfo]]],
) -> str:
    """A digest of every stored array's name, dimensions, shape, dtype and values."""
    described = {
        name: [dims, layout.shape, _type_name(layout), [info.digest for info in shard_infos]]
        for name, (dims, layout, shard_infos) in arrays.items()
    }
    text = json.dumps(described, sort_keys=True, separators=(",", ":"))
    return "sha256:" + hashlib.sha256(text.encode()).hexdigest()


def metadata_files(
    table: Table,
    layouts: Mapping[str, ShardLayout],
    shard_infos: Mapping[str, Sequence[ShardInfo]],
    sources: list[dict[str, Any]],
    record: Mapping[str, Any],
    manifest: Manifest | None = None,
) -> dict[str, bytes]:
    """Every metadata file by name. `record` is added to the `lazyds` attribute."""
    # Imported here, since only a build needs it and it takes a while.
    import zarr

    fields = all_fields(table)
    files: dict[str, Any] = {}
    store = zarr.storage.MemoryStore(files)
    attrs, exact_attrs = to_stored(table.attrs, reserved=CACHE_ATTRS)
    variables: dict[str, Any] = {}
    with warnings.catch_warnings():
        # zarr warns that consolidated metadata is not yet in its specification.
        warnings.simplefilter("ignore")
        group = zarr.create_group(store, zarr_format=3)
        for name, each in fields.items():
            stored, exact = to_stored(each.attrs)
            group.create_array(name, attributes=stored, **_array(each, layouts.get(name)))
            variables[name] = {"is_coord": each.is_coord, "exact_attrs": exact}
            if name in layouts:
                variables[name]["shards"] = [list(info) for info in shard_infos[name]]
                if layouts[name].is_text:
                    variables[name]["string_bytes"] = layouts[name].string_bytes
        if coords := [name for name, each in fields.items() if each.is_coord]:
            attrs["coordinates"] = " ".join(coords)
        arrays = {name: (fields[name].dims, layouts[name], shard_infos[name]) for name in layouts}
        attrs["data_keys"] = sorted(n for n, each in table.fields.items() if not each.is_coord)
        attrs["sources"] = sources
        attrs["checksum"] = content_checksum(arrays)
        if manifest:
            attrs["checksum"] = manifest.checksum(attrs["checksum"])
            record = {**record, MANIFEST: manifest.stored()}
        attrs["lazyds"] = {
            "format": FORMAT,
            **record,
            "created": datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"),
            "exact_attrs": exact_attrs,
            "variables": variables,
        }
        group.update_attributes(attrs)
        zarr.consolidate_metadata(store, zarr_format=3)
    contents = {name: buffer.to_bytes() for name, buffer in files.items()}
    return contents | {METADATA: with_digest(contents[METADATA])}


def write_metadata(store: Store, files: Mapping[str, bytes]) -> None:
    """Write the root's last, once all else is durable: nothing opens without it."""
    for name in files.keys() - {METADATA}:
        write(store, name, files[name])
    store.sync()
    write(store, METADATA, files[METADATA])
    store.sync()


def _array(field: Field, layout: ShardLayout | None) -> dict[str, Any]:
    from zarr import codecs

    options: dict[str, Any] = {
        "shape": field.column.shape,
        "dimension_names": field.dims,
        "chunk_key_encoding": {"name": "default", "separator": "."},
        "filters": None,
    }
    if layout is None:
        # An origin id is the same in every row, so it is the fill value of an array with no shards.
        assert isinstance(field.column, ConstantColumn)
        options["fill_value"] = field.column.value
        layout = ShardLayout.plan(field.column.shape, field.column.dtype, None)
    rest = tuple(max(1, size) for size in layout.shape[1:])
    compressors = [codecs.ZstdCodec(level=ZSTD_LEVEL)] if layout.compression else []
    return options | {
        "dtype": str if layout.is_text else layout.dtype,
        "chunks": (layout.chunk_rows, *rest) if layout.shape else (),
        "shards": (layout.shard_rows, *rest) if layout.shape else None,
        "serializer": codecs.VLenUTF8Codec()
        if layout.is_text
        else codecs.BytesCodec(endian="little"),
        "compressors": [*compressors, codecs.Crc32cCodec()],
    }


def _type_name(layout: ShardLayout) -> str:
    return "string" if layout.is_text else layout.dtype.name
