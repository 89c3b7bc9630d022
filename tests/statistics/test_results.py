import functools
import operator
import os
import subprocess
import sys

import numpy as np
import pytest
import xarray as xr
from PIL import Image

import lazyds
from lazyds.api.channel_stats import channel_stats
from lazyds.api.frechet_distance import frechet_distance
from lazyds.statistics.results import Moments
from lazyds.statistics.sums import Scatter, score_sums

SOURCE = {"name": "train.tar", "size": 10, "checksum": "sha256:abc"}


def vectors(count, width, seed=0):
    random = np.random.default_rng(seed)
    return random.normal(size=(count, width)) @ random.normal(size=(width, width)) + seed


def moments_of(x, logits=None, **more):
    sums = None if logits is None else score_sums(logits, np.arange(len(x)), len(x))
    return Moments(x.mean(axis=0), np.cov(x, rowvar=False), len(x), score_sums=sums, **more)


def scored(logits):
    return moments_of(vectors(len(logits), 2), logits)


def test_sums_of_uneven_shards_equal_numpys_even_far_from_zero():
    x = vectors(500, 7) + 1e8
    total = functools.reduce(operator.add, map(Scatter.of, np.split(x, [1, 2, 300, 490])))
    np.testing.assert_allclose(total.mean, x.mean(axis=0), rtol=1e-14)
    np.testing.assert_allclose(total.products / 499, np.cov(x, rowvar=False), atol=1e-6)


def test_merged_moments_are_those_of_all_the_images():
    x, logits = vectors(300, 5), vectors(300, 4)
    a = moments_of(x[:70], logits[:70], sources=[SOURCE])
    both = a + moments_of(x[70:], logits[70:], sources=[SOURCE])
    assert (both.count, both.sources) == (300, [SOURCE])
    np.testing.assert_allclose(both.mu, x.mean(axis=0), atol=1e-12)
    np.testing.assert_allclose(both.sigma, np.cov(x, rowvar=False), atol=1e-12)
    assert both.inception_score()[0] == pytest.approx(scored(logits).inception_score()[0], rel=0.03)
    with pytest.raises(lazyds.DatasetError, match="no consecutive parts"):
        both.inception_score(consecutive=True)


def test_unlike_moments_are_not_mixed_unnoticed():
    a, b = (moments_of(vectors(20, 3), network=name) for name in "ab")
    with pytest.raises(lazyds.DatasetError, match="different networks"):
        a + b
    with pytest.warns(lazyds.LazydsWarning, match="different networks"):
        frechet_distance(a, b)
    with pytest.raises(lazyds.DatasetError, match="of 3 and of 4 features"):
        frechet_distance(a, moments_of(vectors(20, 4)))
    with pytest.raises(lazyds.DatasetError, match="how many images"):
        a + Moments(a.mu, a.sigma)


def test_the_distance_equals_the_formula_with_scipys_root():
    linalg = pytest.importorskip("scipy.linalg")
    a, b = moments_of(vectors(200, 30)), moments_of(vectors(150, 30, seed=1))
    root = linalg.sqrtm(a.sigma @ b.sigma).real
    expected = np.square(a.mu - b.mu).sum() + np.trace(a.sigma + b.sigma - 2 * root)
    assert frechet_distance(a, b) == pytest.approx(expected, rel=1e-8)
    assert frechet_distance(b, a) == pytest.approx(expected, rel=1e-8)


def test_the_distance_is_exact_with_fewer_images_than_features():
    x = vectors(5, 100)
    a = moments_of(x)
    assert 0 <= frechet_distance(a, a) < 1e-9
    # Tripling every feature moves the mean by twice itself, and each deviation too.
    expected = 4 * (np.square(a.mu).sum() + a.sigma.trace())
    assert frechet_distance(a, moments_of(3 * x)) == pytest.approx(expected, rel=1e-12)
    point = Moments(a.mu, np.zeros((100, 100)))
    assert frechet_distance(a, point) == pytest.approx(a.sigma.trace())


def test_the_consecutive_score_is_biggans():
    logits = vectors(137, 6) / 2
    p = np.exp(logits) / np.exp(logits).sum(axis=1, keepdims=True)
    parts = np.split(p[:130], 10)
    each = [np.exp((q * np.log(q / q.mean(axis=0))).sum(axis=1).mean()) for q in parts]
    score = scored(logits).inception_score(consecutive=True)
    assert score == pytest.approx((np.mean(each), np.std(each)), rel=1e-10)


@pytest.mark.parametrize("labels", [np.arange(5000) // 500, np.arange(5000) % 10])
@pytest.mark.parametrize("never", [-1e4, -np.inf])
def test_neither_class_order_nor_zero_probabilities_spoil_the_score(labels, never):
    # Ten classes, each recognized for certain, have a score of ten. Two more never occur.
    result = scored(np.where(labels[:, None] == np.arange(12), 0, never))
    assert result.inception_score()[0] == pytest.approx(10, abs=0.2)
    assert result.inception_score(consecutive=True)[0] == pytest.approx(10 if labels[1] else 1)


def test_a_score_needs_logits_and_ten_images():
    with pytest.raises(lazyds.DatasetError, match="no class probabilities"):
        moments_of(vectors(20, 2)).inception_score()
    with pytest.raises(lazyds.DatasetError, match="9 images"):
        scored(vectors(9, 3)).inception_score()
    assert scored(vectors(10, 3)).inception_score() == pytest.approx((1, 0))


def test_the_file_is_biggans_with_the_sources_checksum(tmp_path):
    result = moments_of(vectors(40, 5), vectors(40, 3), sources=[SOURCE], network="n")
    result.save(path := tmp_path / "I128_inception_moments.npz")
    with np.load(path) as file:
        assert (file["mu"].dtype, file["sigma"].dtype) == (np.float32, np.float64)
        assert np.array_equal(file["mu"], result.mu.astype(np.float32))
        assert file["checksum"].tolist() == ["sha256:abc"]
    again = Moments.load(path)
    assert np.array_equal(again.mu, result.mu) and np.array_equal(again.sigma, result.sigma)
    assert (again.count, again.sources, again.network) == (40, [SOURCE], "n")
    assert again.inception_score() == result.inception_score()


def test_a_failed_save_leaves_the_old_file(tmp_path, monkeypatch):
    moments_of(vectors(9, 2)).save(path := tmp_path / "m.npz")

    def full(descriptor):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="No space"):
        moments_of(vectors(20, 2)).save(path)
    assert os.listdir(tmp_path) == ["m.npz"] and Moments.load(path).count == 9
    with pytest.raises(ValueError, match=r"ends in \.npz"):
        moments_of(vectors(9, 2)).save(tmp_path / "data.h5")


def test_biggans_own_files_load(tmp_path):
    np.savez(tmp_path / "a.npz", mu=np.zeros(3, np.float32), sigma=np.eye(3))
    np.savez(tmp_path / "b.npz", mu=np.ones(3, np.float32), sigma=4 * np.eye(3))
    assert frechet_distance(tmp_path / "a.npz", str(tmp_path / "b.npz")) == pytest.approx(6)


@pytest.mark.parametrize(
    "content",
    [
        b"",
        b"not an archive",
        {"mu": np.zeros(3)},
        {"mu": np.zeros(3), "sigma": np.eye(2)},
        {"mu": np.full(2, np.nan), "sigma": np.eye(2)},
        {"mu": np.array([{}, {}]), "sigma": np.eye(2)},
    ],
)
def test_a_file_without_moments_is_named(tmp_path, content):
    path = tmp_path / "bad.npz"
    path.write_bytes(content) if isinstance(content, bytes) else np.savez(path, **content)
    with pytest.raises(lazyds.SourceError, match=r"bad\.npz holds no moments"):
        Moments.load(path)


@pytest.mark.parametrize("dims", ["sample channel y x", "sample y x channel", "sample y x"])
@pytest.mark.parametrize("chunks", [None, 7])
def test_channel_statistics_equal_numpys(dims, chunks):
    dims = dims.split()
    sizes = {"sample": 20, "channel": 3, "y": 9, "x": 11}
    values = np.random.default_rng(0).integers(0, 256, [sizes[dim] for dim in dims], np.uint8)
    ds, axes = xr.Dataset({"x0": (dims, values)}), tuple(map(dims.index, ["sample", "y", "x"]))
    mean, std = channel_stats(ds.chunk(sample=chunks) if chunks else ds)
    np.testing.assert_allclose(mean, values.mean(axis=axes) / 255, rtol=1e-12)
    np.testing.assert_allclose(std, values.std(axis=axes) / 255, rtol=1e-12)
    with pytest.raises(lazyds.DatasetError, match="no pixels"):
        channel_stats(ds.isel(sample=[]))


def test_every_pixel_of_files_of_different_sizes_counts_once(tmp_path):
    random = np.random.default_rng(0)
    images = [random.integers(0, n, (n, n + 60, 3), np.uint8) for n in (10, 50, 250)]
    for number, image in enumerate(images):
        Image.fromarray(image).save(tmp_path / f"{number}.png")
    pixels = np.concatenate([image.reshape(-1, 3) for image in images]) / 255
    ds = lazyds.open(lazyds.Images(tmp_path))
    np.testing.assert_allclose(channel_stats(ds), [pixels.mean(axis=0), pixels.std(axis=0)])
    assert channel_stats(ds, size=8) == channel_stats(lazyds.open(lazyds.Images(tmp_path, size=8)))


@pytest.mark.slow
def test_only_running_a_network_needs_torch():
    code = """
import sys
sys.modules["torch"] = None
import numpy, xarray
from lazyds import channel_stats, moments
ds = xarray.Dataset({"image": (("sample", "y", "x"), numpy.full((2, 4, 4), 51, "uint8"))})
print(*channel_stats(ds).mean)
moments(ds)
"""
    run = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert run.stdout.split() == ["0.2"]
    assert "moments needs torch: install lazyds's 'moments' extra" in run.stderr
