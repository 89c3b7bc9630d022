"""HDF5 attributes as plain values that a cache can keep."""

from collections.abc import Container
from typing import Any

import h5py
import numpy as np

from lazyds.sources.hdf5.types import native_rows
from lazyds.sources.variable_names import name_text


def read_attrs(obj: h5py.HLObject, skip: Container[str] = ()) -> dict[str, Any]:
    """The attrs of a group or a dataset, but for those in `skip`.

    Bytes become text if they are UTF-8, arrays of text become lists, a compound becomes a dict,
    a reference becomes its target's path, and an empty attr `None`. One that h5py cannot read
    becomes a note that says so.
    """
    attrs = {}
    for name in obj.attrs:
        if name in skip:
            continue
        try:
            value = _plain(obj.attrs[name], obj)
        except (OSError, TypeError, ValueError, KeyError) as error:
            value = f"<left out, as h5py cannot read it: {error}>"
        attrs[name_text(name)] = value
    return attrs


def packing_of(dataset: h5py.h5d.DatasetID) -> str:
    """A dataset's `scale_factor` and `add_offset` as text. It is quick where there are none."""
    names = [name for name in (b"scale_factor", b"add_offset") if h5py.h5a.exists(dataset, name)]
    attrs = read_attrs(h5py.Dataset(dataset)) if names else {}
    return ", ".join(f"{n}={np.squeeze(attrs[n]).tolist()}" for n in map(name_text, names))


def _plain(value: Any, obj: h5py.HLObject) -> Any:
    if isinstance(value, h5py.Empty):
        return None
    if isinstance(value, h5py.Reference):
        return obj.file[value].name if value else None
    if isinstance(value, str | bytes):
        raw = value.encode(errors="surrogateescape") if isinstance(value, str) else bytes(value)
        try:
            return raw.decode()
        except UnicodeDecodeError:
            return raw
    if not isinstance(value, np.ndarray | np.generic):
        return value
    if value.dtype.names:
        record: Any = value
        return {name: _plain(record[name], obj) for name in value.dtype.names}
    if isinstance(value, np.generic):
        return value.tobytes() if isinstance(value, np.void) else value
    if isinstance(base := h5py.check_vlen_dtype(value.dtype), np.dtype):
        value = native_rows(value, base)
    if value.dtype.kind in "OSV":
        return [_plain(each, obj) for each in value] if value.ndim else _plain(value[()], obj)
    # By its string, so that the dtype loses h5py's metadata too.
    return value.astype(value.dtype.newbyteorder("=").str)
