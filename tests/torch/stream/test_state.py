import dask
import dask.array as da
import numpy as np
import pytest
import xarray as xr

import lazyds
from lazyds.torch import StreamDataset

pytestmark = pytest.mark.filterwarnings("ignore:.*through dask", "ignore:Consolidated metadata")


def through_zarr(folder, values):
    xr.Dataset({"x": ("sample", values)}).to_zarr(folder / "x.zarr")
    return xr.open_zarr(folder / "x.zarr")


def through_delayed(folder, values):
    np.save(folder / "x.npy", values)
    loaded = dask.delayed(np.load)(str(folder / "x.npy"))
    return xr.Dataset({"x": ("sample", da.from_delayed(loaded, values.shape, values.dtype))})


@pytest.mark.parametrize("opened", [through_zarr, through_delayed])
@pytest.mark.parametrize("in_memory", [False, True])
def test_foreign_data_is_told_apart_by_its_values(tmp_path, opened, in_memory):
    def stream(name, values, **options):
        (tmp_path / name).mkdir()
        return StreamDataset(opened(tmp_path / name, values), 8, **options)

    state = stream("a", np.arange(50)).state_dict()
    stream("copy", np.arange(50), in_memory=in_memory).load_state_dict(state)
    other = stream("b", -np.arange(50), in_memory=in_memory)
    with pytest.raises(lazyds.DatasetError, match="other data"):
        other.load_state_dict(state)
    # The first release's states have no such field.
    other.load_state_dict({name: value for name, value in state.items() if name != "rows"})


def test_data_that_is_random_on_each_read_resumes(tmp_path):
    ds = through_zarr(tmp_path, np.arange(50.0))
    ds["x"] = "sample", ds.x.data.map_blocks(lambda x: x + np.random.default_rng().random())
    StreamDataset(ds, 8).load_state_dict(StreamDataset(ds, 8).state_dict())


@pytest.mark.parametrize("name", ["epoch", "position"])
@pytest.mark.parametrize("value", [8.5, -1, "8", None, True, float("nan"), 2**70])
def test_a_place_that_no_stream_has_is_refused(hundred, name, value):
    stream = StreamDataset(hundred, 8)
    with pytest.raises(lazyds.DatasetError, match=f"damaged.*{name} {value!r}"):
        stream.load_state_dict(stream.state_dict() | {name: value})


def test_a_refusal_names_only_what_differs(hundred):
    def refusal(ds, **options):
        with pytest.raises(lazyds.DatasetError) as caught:
            StreamDataset(ds, 8, **options).load_state_dict(StreamDataset(hundred, 8).state_dict())
        return str(caught.value).split(": ")[1].split(". ")[0]

    assert refusal(hundred, shuffle=False) == "shuffle was True and is now False"
    assert refusal(hundred, keys=["x"]) == "it read other data, other rows of it, or other keys"
    assert refusal(lazyds.select(hundred, range(7))).endswith("; samples was 100 and is now 7")
