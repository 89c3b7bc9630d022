import google_crc32c
import numpy as np
import pytest

from lazyds.cache.format import joint_crc, shards


def chunks_and_crcs(count, size):
    chunks = np.random.default_rng(0).integers(0, 256, (count, size), np.uint8)
    return chunks, np.array([google_crc32c.value(each) for each in chunks], np.uint32)


@pytest.mark.parametrize("count", [1, 2, 255, 256, 600])
@pytest.mark.parametrize("size", [1, 7, 4099])
def test_sound_chunks_are_not_checked_one_by_one(monkeypatch, count, size):
    monkeypatch.delattr(shards, "failing")
    assert not len(joint_crc.failing(*chunks_and_crcs(count, size)))


@pytest.mark.parametrize("victims", [[0], [255], [256], [599], [3, 4], [3, 259]])
def test_damage_to_chunks_or_to_their_crcs_is_found(victims):
    chunks, crcs = chunks_and_crcs(600, 33)
    bad_chunks, bad_crcs = chunks.copy(), crcs.copy()
    bad_chunks[victims, 32] ^= 1
    bad_crcs[victims] ^= 1 << 31
    assert joint_crc.failing(bad_chunks, crcs).tolist() == victims
    assert joint_crc.failing(chunks, bad_crcs).tolist() == victims


def test_chunks_that_changed_places_are_found():
    chunks, crcs = chunks_and_crcs(3, 33)
    assert joint_crc.failing(chunks[[2, 1, 0]], crcs).tolist() == [0, 2]
