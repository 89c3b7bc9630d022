"""Reading which file a version is from one of modelforge's dataset YAML files."""

import os
import re
from dataclasses import dataclass
from typing import Any

from lazyds.errors import SourceError
from lazyds.storage.local import LocalFile
from lazyds.storage.urls import PathLike, as_location, is_url

_ALIASES = ("latest", "latest_test")
_NULLS = ("", "~", "null", "Null", "NULL")
# A dataset's file takes a few kilobytes. This catches an HDF5 file that was named by mistake.
_MOST_BYTES = 4 << 20


@dataclass(frozen=True)
class Listed:
    """A file as the YAML lists it. The checksum is in lazyds's form."""

    name: str
    checksum: str | None


@dataclass(frozen=True)
class Version:
    """One version of a dataset. A local one has neither `url` nor `archive`."""

    name: str
    hdf5: Listed
    url: str | None = None
    archive: Listed | None = None


def read_version(path: PathLike, version: str) -> Version:
    """A version, or the one that an alias stands for, in the new format or the old."""
    file = LocalFile.at(as_location(path))
    catalog = _load(file)
    blocks = {name: block for name, block in catalog.items() if _is_version(block)}
    chosen = str(catalog.get(version, version) if version in _ALIASES else version).strip()
    if chosen not in blocks:
        aliases = [alias for alias in _ALIASES if str(catalog.get(alias)) in blocks]
        raise SourceError(
            f"{file.label} has no version {chosen!r} with an hdf5_data_file. Choose from "
            f"{[*aliases, *blocks]}."
        )
    block, where = blocks[chosen], f"version {chosen!r} of {file.label}"
    name = f"{_text(catalog, 'dataset') or 'modelforge'}-{chosen}"
    remote = block.get("remote_dataset") or (None if "local_dataset" in block else block)
    if not isinstance(remote, dict):
        hdf5 = _listed(block.get("local_dataset"), "hdf5_data_file", where)
        return Version(name, Listed(_beside(file.path, hdf5.name), hdf5.checksum))
    url = _text(remote, "url")
    if url is None or not is_url(url):
        raise SourceError(f"In {where}, url is missing or is no URL. Add the address of the file.")
    hdf5, archive = (_listed(remote, entry, where) for entry in ("hdf5_data_file", "gz_data_file"))
    return Version(name, hdf5, url, archive)


def _load(file: LocalFile) -> dict[str, Any]:
    try:
        import yaml
    except ImportError as error:
        raise ImportError(
            "modelforge's YAML files need PyYAML: install the `modelforge` extra of lazyds."
        ) from error
    remedy = "Name one of modelforge's dataset YAML files."
    if file.stamp.size > _MOST_BYTES:
        raise SourceError(f"{file.label} is over {_MOST_BYTES >> 20} MiB, so no YAML. {remedy}")
    with file.open() as handle:
        try:
            # This loader makes nothing but text, lists and dicts. So it runs no code, and an MD5
            # of digits alone or a version named 1.10 does not turn into a number.
            catalog = yaml.load(handle, yaml.BaseLoader)
        except (yaml.YAMLError, RecursionError) as error:
            raise SourceError(f"{file.label} is not valid YAML. Correct it: {error}") from error
    if not isinstance(catalog, dict) or not any(map(_is_version, catalog.values())):
        raise SourceError(f"{file.label} lists no version with an hdf5_data_file. {remedy}")
    return catalog


def _is_version(block: object) -> bool:
    marks = ("remote_dataset", "local_dataset", "hdf5_data_file")
    return isinstance(block, dict) and any(mark in block for mark in marks)


def _text(block: object, entry: str) -> str | None:
    value = block.get(entry) if isinstance(block, dict) else None
    return value.strip() if isinstance(value, str) and value.strip() not in _NULLS else None


def _listed(block: object, entry: str, where: str) -> Listed:
    file = block.get(entry) if isinstance(block, dict) else None
    name, md5 = _text(file, "file_name") or _text(file, "name"), _text(file, "md5")
    if name is None:
        raise SourceError(f"In {where}, {entry} has no file_name. Add one.")
    if md5 is not None and not re.fullmatch(r"[0-9a-fA-F]{32}", md5):
        raise SourceError(
            f"In {where}, the md5 of {entry} is {md5!r}, which is not 32 hex digits. Correct it."
        )
    return Listed(name, md5 and f"md5:{md5.lower()}")


def _beside(catalog: str, name: str) -> str:
    """A local file's path: from the working folder, as in modelforge, or else from the YAML's."""
    if os.path.exists(path := as_location(name)) or is_url(path):
        return path
    return os.path.join(os.path.dirname(catalog), os.path.expanduser(name))
