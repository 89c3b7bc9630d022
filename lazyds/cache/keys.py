"""What goes into the key of a source's cache, and of a derived dataset's."""

import re
import uuid
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from lazyds.cache.entry import Recipe
from lazyds.cache.format.attrs import plain, tagged
from lazyds.cache.lineage import lineage_of, parents_of
from lazyds.digests import digest_json
from lazyds.fetch.workspace import FileDigest, Workspace
from lazyds.fingerprint.hashing import Fingerprinter, UnidentifiedError
from lazyds.fingerprint.indirect import indirect_inputs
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
    """

    recipe: Recipe
    unidentified: UnidentifiedError | None = None
    needs_spot_check: bool = False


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
    files = [each for file in identity.files for each in (file, file.unpacked) if each]
    return Recipe(identity.name, parts, [_described(file) for file in files])


def with_options(recipe: Recipe, options: Mapping[str, Any]) -> Recipe:
    """Add the options of `materialize`. Unset ones are left out, so a new one breaks no key."""
    given = {name: value for name, value in options.items() if value is not None}
    return replace(recipe, parts={**recipe.parts, "options": recipe.parts["options"] | given})


def schema_of(table: Table) -> str:
    """A digest of all that is stored of a table but its values."""
    fields = {
        name: [each.dims, each.is_coord, str(each.column.dtype), _attrs(each.attrs)]
        for name, each in table.fields.items()
    }
    return digest_json([fields, sorted(table.ragged), _attrs(table.attrs)])


def derive(table: Table, workspace: Workspace, *, versioned: bool) -> Derivation:
    """The recipe for any dataset: its sources, its rows and its computation."""
    printer = Fingerprinter(lambda path: file_checksum(workspace, path), versioned=versioned)
    digests, unidentified = {}, None
    for name, column in table.columns():
        try:
            digests[name] = printer.of(column)
        except UnidentifiedError as error:
            digests[name], unidentified = uuid.uuid4().hex, error
    try:
        indirect, reads_files = indirect_inputs(printer)
    except UnidentifiedError as error:
        indirect, reads_files, unidentified = [uuid.uuid4().hex], True, error
    parents = parents_of(printer.roots.values())
    parts = {
        "content": sorted({str(parent.get("checksum", parent["key"])) for parent in parents}),
        "keys": sorted(table.fields),
        "options": {},
        "computation": digest_json([digests, schema_of(table), *indirect]),
    }
    sources = {digest_json(each): each for parent in parents for each in parent["sources"]}
    lineage = lineage_of(table, parents, printer.user_code)
    name = parents[0]["name"].removesuffix("_derived") + "_derived" if parents else "dataset"
    recipe = Recipe(name, parts, list(sources.values()), lineage)
    return Derivation(
        recipe, unidentified, not versioned and (reads_files or bool(printer.user_code))
    )


def file_checksum(workspace: Workspace, path: str) -> str:
    (file,) = workspace.find(path)
    return workspace.digest(file).checksum


def _attrs(attrs: Mapping[str, Any]) -> dict[str, Any]:
    return {str(name): tagged(value) for name, value in attrs.items()}


def _described(file: FileDigest) -> dict[str, Any]:
    return {"name": plain(file.name), "size": file.size, "checksum": file.checksum}
