"""The metadata of a store's groups and arrays. Finding it lists no chunks."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

from lazyds.errors import MissingFileError, SourceError
from lazyds.sources.zarr.files import StoreFiles, join_path
from lazyds.sources.zarr.remote import CONCURRENT_REQUESTS
from lazyds.threads import read_ahead

_CONSOLIDATED = "consolidated_metadata"


@dataclass(frozen=True)
class Node:
    """A group or an array.

    Attributes:
        path: Where it is in the store.
        document: Its `zarr.json`, `.zarray` or `.zgroup`, less attrs and what that consolidates.
        described_by: The file that this was read from.
    """

    path: str
    document: dict[str, Any]
    attrs: dict[str, Any]
    described_by: str

    @property
    def is_array(self) -> bool:
        return "shape" in self.document


def nodes_below(files: StoreFiles, group: str) -> list[Node]:
    """The node at `group`, then all below it. Like xarray, it trusts consolidated metadata."""
    for top in dict.fromkeys(["", group]):
        node, consolidated = _read_node(files, top)
        if node and not node.is_array and node.document["zarr_format"] == 2:
            consolidated = _consolidated_v2(files, top)
        if node and consolidated:
            known = {each.path: each for each in (node, *consolidated)}
            if group in known:
                below = [path for path in sorted(known) if path.startswith(f"{group}/".lstrip("/"))]
                return [known[path] for path in dict.fromkeys([group, *below])]
    if node is None:
        raise _no_store(files, group)
    return list(_walk(files, node))


def is_store(files: StoreFiles) -> bool:
    return _read_node(files, "")[0] is not None


def _no_store(files: StoreFiles, group: str) -> Exception:
    if group and is_store(files):
        held = [name for name in files.names("") if _read_node(files, name)[0]]
        return SourceError(f"{files.label} has no group {group!r}. Choose from {held[:20]}.")
    return MissingFileError(
        f"There is no Zarr store at {join_path(files.label, group)}: it has no zarr.json, "
        ".zgroup or .zarray. Check the path."
    )


def _walk(files: StoreFiles, node: Node) -> Iterator[Node]:
    yield node
    if not node.is_array:
        names = [name for name in files.names(node.path) if not name.startswith(".z")]
        jobs = (
            partial(_read_node, files, join_path(node.path, n)) for n in names if n != "zarr.json"
        )
        threads = CONCURRENT_REQUESTS if files.is_remote else 0
        for child, _ in list(read_ahead(jobs, threads, threads)):
            if child and child.document["zarr_format"] == node.document["zarr_format"]:
                yield from _walk(files, child)


def _read_node(files: StoreFiles, path: str) -> tuple[Node | None, list[Node]]:
    """The node at a path, and any that its own file consolidates."""
    if (document := _read_json(files, name := join_path(path, "zarr.json"))) is not None:
        node, *below = _nodes_v3(files, path, document, name)
        return node, below
    for name in (join_path(path, ".zarray"), join_path(path, ".zgroup")):
        if (document := _read_json(files, name)) is not None:
            attrs = _read_json(files, join_path(path, ".zattrs"))
            return _node(files, path, document, attrs, name), []
    return None, []


def _nodes_v3(files: StoreFiles, path: str, document: Any, name: str) -> Iterator[Node]:
    yield (node := _node(files, path, document, None, name))
    if not node.is_array and document.get(_CONSOLIDATED):
        for inner, each in _entries(files, name, document[_CONSOLIDATED]).items():
            yield from _nodes_v3(files, join_path(path, inner), each, name)


def _consolidated_v2(files: StoreFiles, top: str) -> list[Node]:
    document = _read_json(files, name := join_path(top, ".zmetadata"))
    entries = {} if document is None else _entries(files, name, document)
    nodes = []
    for entry, each in entries.items():
        path, _, kind = entry.rpartition("/")
        if kind in (".zarray", ".zgroup"):
            attrs = entries.get(join_path(path, ".zattrs"))
            nodes.append(_node(files, join_path(top, path), each, attrs, name))
    return nodes


def _entries(files: StoreFiles, name: str, consolidated: Any) -> dict[str, Any]:
    entries = consolidated.get("metadata") if isinstance(consolidated, dict) else None
    if not isinstance(entries, dict) or any(".." in path.split("/") for path in entries):
        raise _damaged(files, name, "its consolidated metadata makes no sense")
    return entries


def _node(files: StoreFiles, path: str, document: Any, attrs: Any, name: str) -> Node:
    if not isinstance(document, dict) or document.get("zarr_format") not in (2, 3):
        raise _damaged(files, name, "it is not in Zarr format 2 or 3")
    attrs = attrs or document.get("attributes") or {}
    if not isinstance(attrs, dict):
        raise _damaged(files, name, "its attributes are no mapping")
    rest = {key: each for key, each in document.items() if key not in ("attributes", _CONSOLIDATED)}
    return Node(path, rest, attrs, name)


def _read_json(files: StoreFiles, name: str) -> Any:
    content = files.read(name)
    try:
        return None if content is None else json.loads(content)
    except ValueError as error:
        raise _damaged(files, name, f"it is not JSON: {error}") from error


def _damaged(files: StoreFiles, name: str, cause: str) -> SourceError:
    return SourceError(
        f"{files.label}/{name} is damaged: {cause}. Copy the store again, or write it again."
    )
