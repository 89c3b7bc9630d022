import io
import struct
import zlib

import numpy as np
import pytest
from PIL import Image

from lazyds import SourceError
from lazyds.imaging.masks import decode_mask
from lazyds.imaging.png import palette_indices
from tests.imaging.making import blocks, mask_file


def chunk(name, content):
    body = name + content
    return struct.pack(">I", len(content)) + body + struct.pack(">I", zlib.crc32(body))


def png(height, width, rows):
    header = struct.pack(">II5B", width, height, 8, 3, 0, 0, 0)
    parts = (b"IHDR", header), (b"PLTE", bytes(768)), (b"IDAT", zlib.compress(rows)), (b"IEND", b"")
    return b"\x89PNG\r\n\x1a\n" + b"".join(chunk(*each) for each in parts)


@pytest.mark.parametrize("shape", [(1, 1), (3, 50), (400, 401)])
def test_indices_are_pillows(shape):
    ids = np.random.default_rng(0).integers(0, 256, shape, np.uint8)
    file = mask_file(ids)
    for data in (file, memoryview(file), np.frombuffer(file, np.uint8).repeat(2)[::2]):
        np.testing.assert_array_equal(palette_indices(data), ids, strict=True)


def test_filtered_rows_are_left_to_pillow():
    file = png(2, 3, bytes([1, 5, 1, 1, 2, 1, 1, 1]))
    assert palette_indices(file) is None
    assert decode_mask(file).tolist() == np.asarray(Image.open(io.BytesIO(file))).tolist()
    assert decode_mask(file).tolist() == [[5, 6, 7], [6, 7, 8]]


def test_a_damaged_file_never_takes_the_fast_way():
    file = mask_file(blocks(32, 32))
    for at in range(len(file)):
        assert palette_indices(file[:at]) is None
        assert palette_indices(file[:at] + bytes([file[at] ^ 4]) + file[at + 1 :]) is None
    assert palette_indices(png(2, 3, bytes(7))) is None
    assert palette_indices(png(2, 3, bytes(1 << 20))) is None
    with pytest.raises(SourceError, match="limit"):
        decode_mask(png(20_000, 20_000, bytes(8)))
