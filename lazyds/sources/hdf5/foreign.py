"""Files that get mistaken for plain HDF5: what each is, and how to read it."""

from collections.abc import Collection, Mapping
from typing import Any

from lazyds.errors import SourceError

_BY_XARRAY = (
    "Open it with xarray.open_dataset(path, chunks={}), rename the dimension that counts the "
    "samples to 'sample', and give that dataset to lazyds.materialize."
)
_BY_FIRST_BYTES = {
    (b"CDF\x01", b"CDF\x02", b"CDF\x05"): ("a netCDF-3", _BY_XARRAY),
    (b"GRIB",): ("a GRIB", f"Install cfgrib. {_BY_XARRAY}"),
    (b"\x0e\x03\x13\x01",): ("an HDF4", "Convert it with h4toh5."),
    (b"MATLAB 5.0",): (
        "a MATLAB 5",
        "Save it with save(..., '-v7.3'), or read it with scipy.io.loadmat and write its arrays "
        "with numpy.savez.",
    ),
}
HEAD_BYTES = 16


def refuse_other_format(label: str, head: bytes) -> None:
    """Raise if a file's first bytes are those of a known format that is not HDF5."""
    for starts, (kind, remedy) in _BY_FIRST_BYTES.items():
        if head.startswith(starts):
            raise SourceError(f"{label} is {kind} file, which is not HDF5 inside. {remedy}")


def refuse_pandas_store(label: str, names: Collection[str], attrs: Mapping[str, Any]) -> None:
    """Raise if all of a file's variables are pandas's blocks, which have lost their columns."""
    frames = tuple(name.removesuffix("pandas_type") for name in attrs if _marks_frame(name))
    if frames and all(name.startswith(frames) for name in names):
        raise SourceError(
            f"{label} is a pandas store, which keeps columns in blocks and may pickle some. If you "
            "trust it, use pandas.read_hdf(path).rename_axis('sample').to_xarray(), and give that "
            "dataset to lazyds.materialize. To read its raw blocks, name them with keys=."
        )


def _marks_frame(attr: str) -> bool:
    return f".{attr}".endswith(".pandas_type")
