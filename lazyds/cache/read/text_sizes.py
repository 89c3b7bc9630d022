"""How long a stored variable's strings are, without decoding any."""

import math
from collections.abc import Mapping

from lazyds.cache.format import shards
from lazyds.cache.format.layout import ShardLayout
from lazyds.cache.format.shards import DamageError, ShardInfo
from lazyds.errors import CacheError
from lazyds.storage.store import Store

_MOST_ASKED = 16


def stored_string_bytes(store: Store, layout: ShardLayout, infos: Mapping[int, ShardInfo]) -> int:
    """The mean size of a string in these shards.

    The metadata tells, except for compressed shards of the first release. A few of those are asked
    for the header of their first chunk.
    """
    if not (infos and layout.shape):
        return 0
    if not layout.compression:
        ends = shards.footer_bytes(layout)
        sizes = {
            shard: info.size - ends - shards.CRC_BYTES * layout.chunks_in(shard)
            for shard, info in infos.items()
        }
        chunks = sum(map(layout.chunks_in, infos))
        rows = sum(len(range(*layout.span(shard))) for shard in infos)
    elif layout.string_bytes is not None:
        return layout.string_bytes
    else:
        asked = list(infos)[:: math.ceil(len(infos) / _MOST_ASKED)]
        ranges = [(layout.file_name(shard), 0, shards.ZSTD_HEADER_BYTES) for shard in asked]
        try:
            sizes = dict(
                zip(asked, map(shards.unpacked_bytes, store.read_ranges(ranges)), strict=True)
            )
        except (OSError, CacheError, DamageError):
            # A read of the values will say what is wrong.
            return 0
        chunks = len(asked)
        rows = sum(min(layout.chunk_rows, len(range(*layout.span(shard)))) for shard in asked)
    text = sum(sizes.values()) - chunks * shards.text_overhead(layout)
    return max(0, math.ceil(text / (rows * math.prod(layout.shape[1:]))))
