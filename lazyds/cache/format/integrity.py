"""Telling whether a cache's root metadata is still as it was written."""

import contextlib
import json
from collections.abc import Mapping
from typing import Any

from lazyds.cache.format.attrs import NESTED, from_stored, plain
from lazyds.digests import digest_json
from lazyds.storage.store import AccessDeniedError, Store

DIGEST = "metadata_digest"
# Builds without a digest have exactly these, so a digest whose name is damaged is not overlooked.
_FIELDS_WITHOUT_DIGEST = {
    *("format", "name", "key", "parts", "lineage", "reason", "created"),
    *("exact_attrs", "variables"),
}
Document = dict[str, Any]


def with_digest(content: bytes) -> bytes:
    """A root `zarr.json` with the digest of all else in it."""
    document = json.loads(content)
    document["attributes"]["lazyds"][DIGEST] = digest_json(document)
    return json.dumps(document, indent=2).encode()


def was_written_as(document: Document, number: int) -> bool:
    """Whether it was written in the format `number`, whichever it names now.

    A build with a digest is checked whole. One without is checked only by the parts of its key.
    """
    attrs = document["attributes"]
    record = {**attrs["lazyds"], "format": number}
    if DIGEST not in record:
        return bool(record.get("key") == digest_json({"format": number, **record.get("parts", {})}))
    digest = record.pop(DIGEST)
    return bool(digest == digest_json({**document, "attributes": {**attrs, "lazyds": record}}))


def cross_check(document: Document) -> None:
    """Raise `ValueError` where a build without a digest says one thing twice, and differently."""
    attrs, nodes = document["attributes"], document["consolidated_metadata"]["metadata"]
    record = attrs["lazyds"]
    variables = record["variables"]
    coords = [name for name, each in variables.items() if each["is_coord"]]
    lineage = {"parents", "operations", "functions"}
    agreements = {
        "fields": record.keys() == _FIELDS_WITHOUT_DIGEST,
        "kind of node": (document["zarr_format"], document["node_type"]) == (3, "group"),
        "variables": variables.keys() == nodes.keys(),
        "data keys": attrs["data_keys"] == sorted(variables.keys() - coords),
        "coordinates": attrs.get("coordinates", "") == " ".join(coords),
        "sources": all(each.keys() == {"name", "size", "checksum"} for each in attrs["sources"]),
        "lineage": record["lineage"] is None or record["lineage"].keys() == lineage,
        "attrs": _attrs_agree(attrs, record["exact_attrs"])
        and all(
            _attrs_agree(nodes[name]["attributes"], each["exact_attrs"])
            for name, each in variables.items()
        ),
    }
    for what, agrees in agreements.items():
        if not agrees:
            raise ValueError(f"what it says of its {what} does not add up")


def check_copies(store: Store, file: str, nodes: Mapping[str, Any], most_bytes: int) -> None:
    """Raise `ValueError` unless each array's own metadata `file` repeats its consolidated node."""
    # lazyds never needed those files, so a cache that was copied without them still opens.
    with contextlib.suppress(FileNotFoundError, AccessDeniedError):
        copies = store.read_ranges([(f"{name}/{file}", 0, most_bytes) for name in nodes])
        for (name, node), copy in zip(nodes.items(), copies, strict=True):
            if json.loads(copy) != node:
                raise ValueError(f"it differs from {name}/{file}")


def _attrs_agree(stored: Mapping[str, Any], exact: Mapping[str, Any]) -> bool:
    nearest, values = {**stored, **stored.get(NESTED, {})}, from_stored(stored, exact)
    # The nearest JSON of a masked array has nulls where its exact form has numbers.
    return all(
        plain(values[name]) == nearest[name] or "null" in json.dumps(nearest[name])
        for name in exact
    )
