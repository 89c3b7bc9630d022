"""What a cache is made from, and the key that follows from that."""

from dataclasses import dataclass, field
from typing import Any

from lazyds.cache.format.manifest import Manifest
from lazyds.cache.format.metadata import FORMAT
from lazyds.cache.format.pointer import POINTER as POINTER
from lazyds.digests import digest_json
from lazyds.threads import cached_property

# The part of a random key that says which dataset it is probably of, and when it was made.
SERIES = "series"


@dataclass(frozen=True)
class Recipe:
    """What a cache is made from.

    Attributes:
        name: Names its folder.
        key_parts: What the key is a digest of. All have `content`, `keys` and `options`. A revised
            reader adds `revision`. A derived dataset adds `computation`, and perhaps `folders` and
            `series`. They are stored as `parts`, so that a miss can be explained.
        sources: The `sources` attribute.
        lineage: The datasets and operations that it is derived from.
        fingerprints: Digests of the pieces of `computation`, which say which of them changed.
        is_named: Whether the user chose the name.
        manifest: For a per-file cache, the parts that hold its other variables.
    """

    name: str
    key_parts: dict[str, Any]
    sources: list[dict[str, Any]]
    lineage: dict[str, Any] | None = field(default=None)
    fingerprints: dict[str, Any] | None = None
    is_named: bool = False
    manifest: Manifest | None = None

    @cached_property
    def key(self) -> str:
        return digest_json({"format": FORMAT, **self.key_parts})
