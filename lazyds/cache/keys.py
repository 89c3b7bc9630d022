"""What goes into the key of a source's cache, and of a derived dataset's."""

import os
import re
import time
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from lazyds.cache.format.attrs import plain, tagged
from lazyds.cache.lineage import lineage_of, parents_of
from lazyds.cache.recipe import SERIES, Recipe
from lazyds.cache.write.scheduling import on_workers
from lazyds.digests import digest_json
from lazyds.fetch.workspace import FileDigest, Workspace
from lazyds.fingerprint.folders import log_files
from lazyds.fingerprint.foreign.inputs import ForeignInputs
from lazyds.fingerprint.foreign.printer import FilePrinter
from lazyds.fingerprint.foreign.state import OPENED_AT
from lazyds.fingerprint.hashing import UnidentifiedError
from lazyds.fingerprint.indirect import indirect_inputs
from lazyds.fingerprint.ingredients import ingredients_of
from lazyds.fingerprint.outline import outline_of
from lazyds.model.table import Table
from lazyds.source_protocol import Source

# The names that lazyds itself puts among the options. A source's own get a prefix.
_RESERVED = re.compile(r"(source\.)*(source|version|compression|shard_bytes)")


@dataclass(frozen=True)
class Derivation:
    """A derived dataset's recipe, and how far its key can be trusted.

    Attributes:
        unidentified: What made the key a random one, if anything did.
        needs_spot_check: Whether it runs code whose edits the key could miss.
        foreign: The files that it reads through other libraries. Confirm them before a build,
            and check them after it.
    """

    recipe: Recipe
    unidentified: UnidentifiedError | None = None
    needs_spot_check: bool = False
    foreign: ForeignInputs | None = None


def source_recipe(source: Source, workspace: Workspace) -> Recipe:
    """The recipe for a source, without the options of `materialize`."""
    identity = source.identify(workspace)
    keys = identity.keys
    options = {
        f"source.{name}" if _RESERVED.fullmatch(name) else name: value
        for name, value in plain(identity.options).items()
    }
    parts: dict[str, Any] = {
        "content": [file.checksum for file in identity.files],
        "keys": dict(keys) if isinstance(keys, Mapping) else keys and sorted(set(keys)),
        "options": {"source": type(source).__name__, **options},
    }
    if identity.revision != 1:
        parts["revision"] = identity.revision
    return Recipe(identity.name, parts, describe_files(identity.files))


def describe_files(files: Sequence[FileDigest]) -> list[dict[str, Any]]:
    """The `sources` attribute."""
    return [_described(each) for file in files for each in (file, file.unpacked) if each]


def with_options(recipe: Recipe, options: Mapping[str, Any]) -> Recipe:
    """Add the options of `materialize`. Unset ones are left out, so a new one breaks no key."""
    given = {name: value for name, value in options.items() if value is not None}
    return replace(
        recipe, key_parts={**recipe.key_parts, "options": recipe.key_parts["options"] | given}
    )


def schema_of(table: Table) -> str:
    """A digest of all that is stored of a table but its values."""
    fields = {
        name: [each.dims, each.is_coord, str(each.column.dtype), _attrs(each.attrs)]
        for name, each in table.fields.items()
    }
    return digest_json([fields, sorted(table.ragged), _attrs(table.attrs)])


def derive(
    table: Table, workspace: Workspace, *, versioned: bool, doubt: UnidentifiedError | None = None
) -> Derivation:
    """The recipe for any dataset: its sources, its rows and its computation.

    Args:
        doubt: Why the files that other libraries opened are not to be trusted.
    """
    inputs = ForeignInputs(workspace, on_workers, doubt)
    printer = FilePrinter(partial(file_checksum, workspace), inputs, workspace, versioned=versioned)
    digests, unidentified = {}, None
    for name, column in table.columns():
        try:
            digests[name] = printer.of(column)
        except UnidentifiedError as error:
            unidentified = error
    try:
        printer.save()
    except UnidentifiedError as error:
        return derive(table, workspace, versioned=versioned, doubt=error)
    try:
        indirect, listings, reads_files = indirect_inputs(printer)
    except UnidentifiedError as error:
        indirect, listings, reads_files, unidentified = [], {}, True, error
    parents = parents_of(printer.roots.values())
    content = {str(parent.get("checksum", parent["key"])) for parent in parents}
    if files := inputs.sources():
        parents.append(_opened(files))
        content.update([parents[-1]["key"]] if printer.keyed else ())
    schema = schema_of(_without_time_of_opening(table))
    parts: dict[str, Any] = {
        "content": sorted(content),
        "keys": sorted(table.fields),
        "options": {},
        "computation": digest_json([digests, schema, *indirect]),
    }
    if listings:
        parts["folders"] = plain(listings)
    if unidentified:
        series = digest_json([outline_of(table, printer), schema])
        parts |= {"computation": uuid.uuid4().hex, SERIES: {"id": series, "time": time.time()}}
    sources = {digest_json(each): each for parent in parents for each in parent["sources"]}
    lineage = lineage_of(table, parents, printer.user_code)
    name = parents[0]["name"].removesuffix("_derived") + "_derived" if parents else "dataset"
    may_miss = reads_files or printer.user_code or not all(each.is_stock for each in printer.keyed)
    fingerprints = {
        "code": {} if unidentified else ingredients_of(printer),
        "variables": {name: digest[:8] for name, digest in digests.items()},
        "schema": schema[:8],
    }
    recipe = Recipe(name, parts, list(sources.values()), lineage, plain(fingerprints))
    is_checked = bool(may_miss) and not versioned
    return Derivation(
        recipe, unidentified, is_checked, inputs if files and not unidentified else None
    )


def _without_time_of_opening(table: Table) -> Table:
    history = table.attrs.get("history")
    if not isinstance(history, str):
        return table
    return replace(table, attrs={**table.attrs, "history": OPENED_AT.sub("", history)})


def _opened(files: list[dict[str, Any]]) -> dict[str, Any]:
    """The parent that stands for all the files that other libraries opened."""
    sources = plain(files)
    name = os.path.splitext(sources[0]["name"])[0]
    key = digest_json([each["checksum"] for each in sources])
    return {"kind": "xarray", "name": name, "key": key, "sources": sources}


def file_checksum(workspace: Workspace, path: str) -> str:
    if os.path.realpath(path) in log_files():
        return "log"
    (file,) = workspace.find(path)
    return workspace.digest(file).checksum


def _attrs(attrs: Mapping[str, Any]) -> dict[str, Any]:
    return {str(name): tagged(value) for name, value in attrs.items()}


def _described(file: FileDigest) -> dict[str, Any]:
    return {"name": plain(file.name), "size": file.size, "checksum": file.checksum}
