import functools

import numpy as np
import pytest
import xarray as xr

import lazyds

torch = pytest.importorskip("torch")
CUDNN, MATMUL = torch.backends.cudnn, torch.backends.cuda.matmul
IMAGES = np.random.default_rng(0).integers(0, 256, (6, 3, 4, 4), "u1")
DS = xr.Dataset({"image": (("sample", "channel", "y", "x"), IMAGES)})


def precisions():
    return [each.fp32_precision for each in (MATMUL, CUDNN.conv, CUDNN.rnn)]


@pytest.mark.parametrize(("switch", "on"), [("allow_tf32", True), ("fp32_precision", "tf32")])
def test_a_network_runs_without_tf32_and_the_users_setting_returns(request, switch, on):
    for name in ("fp32_precision", "allow_tf32"):
        request.addfinalizer(functools.partial(setattr, MATMUL, name, getattr(MATMUL, name)))
    setattr(MATMUL, switch, on)
    before, during = precisions(), []
    lazyds.moments(DS, lambda x: during.append(precisions()) or x.flatten(1), version=1)
    assert during == [["ieee"] * 3] and precisions() == before == ["tf32"] * 3
    assert getattr(MATMUL, switch) == on and CUDNN.allow_tf32


def test_autocast_does_not_change_the_result():
    network = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(48, 5))
    with torch.autocast("cpu"):
        inside = lazyds.moments(DS, network)
    np.testing.assert_array_equal(inside.mu, lazyds.moments(DS, network, force=True).mu)
