import pickle

import numpy as np
import pytest
import torch

from lazyds.torch.recycling import Recycler

SHAPE = 1200, 1000


@pytest.mark.parametrize("view", [lambda a: a[3:5].T, lambda a: torch.from_numpy(a)[7].numpy()])
def test_memory_is_used_again_only_once_no_view_of_it_is_left(view):
    recycler = Recycler()
    first = recycler.empty(SHAPE, np.float32)
    first[:], address, kept = 7, first.ctypes.data, view(first)
    del first
    second = recycler.empty(SHAPE, np.float32)
    assert second.shape == SHAPE and not np.shares_memory(second, kept)
    del kept
    third = recycler.empty((1100, 1000), np.float32)
    assert third.ctypes.data == address and (third == 7).all()
    del third
    assert recycler.empty((1300, 1000), np.float64).shape == (1300, 1000)


def test_only_a_few_arrays_are_kept_and_a_pickle_has_none():
    recycler = Recycler()
    assert len([recycler.empty(SHAPE, np.float32) for _ in range(9)]) == 9
    assert len(recycler._free) == 4 and len(pickle.dumps(recycler)) < 100


def test_text_gets_memory_of_its_own():
    assert Recycler().empty(SHAPE, np.dtypes.StringDType())[5, 5] == ""
