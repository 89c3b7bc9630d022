import os
import subprocess
import sys
import threading
import tracemalloc
from pathlib import Path

import h5py
import numpy as np
import pytest
import xarray as xr
from PIL import Image

import lazyds
from lazyds.api.frechet_distance import frechet_distance
from lazyds.api.moments import moments
from lazyds.statistics.results import Moments

torch = pytest.importorskip("torch")
MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


@pytest.fixture(autouse=True, scope="module")
def one_thread():
    """A team of threads spins when other tests take its cores."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


@pytest.fixture
def seen(monkeypatch):
    """How many images each call of a convolution gets. Patching a library changes no key."""
    sizes, conv2d = [], torch.nn.functional.conv2d
    monkeypatch.setattr(
        torch.nn.functional, "conv2d", lambda x, *rest: sizes.append(len(x)) or conv2d(x, *rest)
    )
    return sizes


def small(seed=0):
    nn = torch.nn
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        layers = nn.Conv2d(3, 6, 3), nn.BatchNorm2d(6), nn.Dropout(), nn.ReLU()
    return nn.Sequential(*layers, nn.AdaptiveMaxPool2d(1), nn.Flatten())


def noise(count, side=8, channels=3):
    return np.random.default_rng(0).integers(0, 256, (count, channels, side, side), np.uint8)


def dataset(images):
    return xr.Dataset({"image": (("sample", "channel", "y", "x"), images)})


def standardized(images):
    """BigGAN's arithmetic, which goes by way of [-1, 1]."""
    x = ((torch.from_numpy(np.array(images)).float() / 255 - 0.5) / 0.5 + 1) / 2
    return (x - torch.tensor(MEAN).view(3, 1, 1)) / torch.tensor(STD).view(3, 1, 1)


def assert_matches(result, features):
    features = features.detach().double().numpy()
    mu, sigma = features.mean(axis=0), np.cov(features, rowvar=False)
    assert result.count == len(features)
    np.testing.assert_allclose(result.mu, mu, atol=1e-4 * np.abs(mu).max())
    np.testing.assert_allclose(result.sigma, sigma, atol=1e-4 * sigma.max())


@pytest.fixture
def source(tmp_path):
    with h5py.File(tmp_path / "data.h5", "w") as file:
        file["imgs"], file["labels"] = noise(60), np.arange(60)
    return lazyds.HDF5(tmp_path / "data.h5")


@pytest.fixture
def folder(tmp_path):
    for number, image in enumerate(noise(14, 24)):
        image = image.transpose(1, 2, 0)[: 12 + number // 3]
        Image.fromarray(image).save(tmp_path / f"{number}.png")
    return tmp_path


@pytest.mark.parametrize("batch_size", [50, 5000])
def test_moments_equal_numpys(batch_size):
    result = moments(dataset(noise(2100)), small(), batch_size=batch_size)
    assert_matches(result, small().eval()(standardized(noise(2100))))


def test_sources_caches_views_and_derived_data(source):
    features, ds = small().eval()(standardized(noise(60))), lazyds.open(source, chunks=25)
    cached = lazyds.materialize(source)
    for each in (ds, cached):
        assert_matches(result := moments(each, small()), features)
        assert result.sources == cached.attrs["sources"]
    assert_matches(moments(lazyds.select(cached, [5, 3, 3]), small()), features[[5, 3, 3]])
    assert_matches(moments(lazyds.open(source, chunks=None), small()), features)
    assert_matches(moments(ds.isel(sample=slice(9)), small()), features[:9])
    inverted = ds.assign(imgs=255 - ds.imgs)
    assert_matches(moments(inverted, small()), small().eval()(standardized(255 - noise(60))))
    halves = [moments(lazyds.select(cached, slice(n, None, 2)), small()) for n in (0, 1)]
    assert_matches(halves[0] + halves[1], features)


def test_encoded_images_as_they_are_or_cropped_as_by_the_source(folder):
    network, encoded = small().eval(), lazyds.materialize(lazyds.Images(folder))
    images = [image[None, :, : 12 + n // 3] for n, image in enumerate(noise(14, 24))]
    features = torch.cat([network(standardized(image)) for image in images])
    assert_matches(moments(encoded, network), features)
    assert_matches(moments(encoded.isel(sample=[13, 2, 7]), network), features[[13, 2, 7]])
    stored = moments(lazyds.open(lazyds.Images(folder, size=8)), network)
    assert np.array_equal(moments(encoded, network, size=8).sigma, stored.sigma)
    with pytest.raises(lazyds.DatasetError, match="Pass size="):
        moments(encoded, torch.nn.Flatten())


def test_grey_is_repeated_and_alpha_dropped():
    network, grey, rgba = small().eval(), noise(9, channels=1), noise(9, channels=4)
    assert_matches(moments(dataset(grey), network), network(standardized(grey.repeat(3, axis=1))))
    assert_matches(moments(dataset(rgba), network), network(standardized(rgba[:, :3])))
    raw = moments(dataset(grey), torch.nn.Flatten(), mean=0, std=1)
    assert_matches(raw, torch.from_numpy(grey).flatten(1) / 255)


def test_the_users_module_is_left_as_it_was():
    network = small()
    network[2].eval()
    moments(dataset(noise(9)), network)
    assert [layer.training for layer in network[:3]] == [True, True, False]
    assert network[1].num_batches_tracked == 0


def test_a_second_call_runs_the_network_on_a_few_images(source, seen, cache_dir):
    first = moments(lazyds.open(source), small())
    assert sum(seen) == 60 + 4
    seen.clear()
    second = moments(lazyds.open(source), small().eval(), batch_size=5)
    assert sum(seen) == 4
    assert np.array_equal(first.sigma, second.sigma) and np.array_equal(first.mu, second.mu)
    assert (first.count, first.sources, first.network) == (60, second.sources, second.network)
    (entry,) = cache_dir.glob("data_moments-*")
    lazyds.verify(entry)
    assert np.array_equal(lazyds.open(entry).sigma, first.sigma)
    moments(lazyds.open(source), small(), force=True)
    assert sum(seen) == 4 + 64


def test_other_data_weights_or_options_are_no_hit(source):
    ds = lazyds.open(source)
    results = [
        moments(ds, small()),
        moments(ds, small(seed=1)),
        moments(ds, small(), size=6),
        moments(ds, small(), mean=0.5),
        moments(ds, small(seed=2), version=1),
        moments(ds, small(seed=3), version=1),
        moments(lazyds.select(ds, [0, 19, 1, 39, 59]), small()),
    ]
    with h5py.File(source.path, "r+") as file:
        file["imgs"][1] = 0
    results.append(moments(lazyds.open(source), small()))
    assert len({each.mu.tobytes() for each in results}) == len(results)


@pytest.mark.slow
def test_a_hit_needs_no_more_than_the_same_data_and_weights(source, seen):
    code = f"""
import lazyds
from lazyds import moments
from tests.api.test_moments import small
moments(lazyds.open({str(source.path)!r}), small())
"""
    environment = os.environ | {"PYTHONHASHSEED": "7"}
    root = Path(__file__).parents[2]
    subprocess.run([sys.executable, "-c", code], cwd=root, env=environment, check=True)
    moments(lazyds.open(source), small())
    assert sum(seen) == 4


def test_an_edit_that_the_key_misses_is_caught_by_the_sample(source, seen, monkeypatch):
    ds = lazyds.open(source)
    before = moments(ds, small())
    moments(ds, small(), version=1)
    monkeypatch.setattr(torch.nn.functional, "relu", lambda x, inplace: 2 * x.clamp(min=0))
    with pytest.warns(lazyds.LazydsWarning, match="differs from the cache"):
        np.testing.assert_allclose(moments(ds, small()).mu, 2 * before.mu)
    seen.clear()
    assert np.array_equal(moments(ds, small(), version=1).mu, before.mu) and not seen


def test_a_network_that_cannot_be_identified_is_not_cached(cache_dir):
    lock = threading.Lock()

    def network(images):
        with lock:
            return images.mean(dim=(2, 3))

    with pytest.warns(lazyds.LazydsWarning, match="Pass version="):
        result = moments(dataset(noise(9)), network)
    assert_matches(result, network(standardized(noise(9))))
    assert not list(cache_dir.glob("*moments*"))
    moments(dataset(noise(9)), network, version="a")
    assert len(list(cache_dir.glob("*moments*"))) == 1


@pytest.mark.slow
def test_memory_does_not_grow_with_the_images(tmp_path):
    def peak(count):
        with h5py.File(path := tmp_path / f"{count}.h5", "w") as file:
            file["image"] = noise(count, side=4)
        ds = lazyds.materialize(path)
        tracemalloc.start()
        try:
            moments(ds, torch.nn.Flatten())
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(7_000) < 1.3 * peak(2_100)


@pytest.mark.parametrize(
    ("network", "options", "error", "message"),
    [
        (lambda x: x, {}, lazyds.DatasetError, "each a matrix"),
        (lambda x: {"features": x}, {}, lazyds.DatasetError, "dict"),
        (lambda x: x.flatten(1) / (x.amax((1, 2, 3))[:, None] > 0), {}, ValueError, "sample 4"),
        ("inception.pth", {}, TypeError, "weights="),
        (torch.nn.Flatten(), {"weights": "a.pth"}, ValueError, "default Inception"),
        (torch.nn.Flatten(), {"batch_size": 0}, ValueError, "batch_size"),
        (torch.nn.Flatten(), {"size": 0}, ValueError, "size"),
        (torch.nn.Flatten(), {"key": "photo"}, lazyds.DatasetError, "holds no images"),
    ],
)
def test_mistakes_are_explained_and_leave_no_thread(network, options, error, message):
    images, threads = noise(200), threading.active_count()
    images[4] = 0
    with pytest.raises(error, match=message) as caught:
        moments(dataset(images), network, **options)
    assert caught.traceback and threading.active_count() <= threads


def test_a_damaged_image_is_named(folder):
    (folder / "6.png").write_bytes((folder / "6.png").read_bytes()[:200])
    with pytest.raises(lazyds.SourceError, match=r"6\.png"):
        moments(lazyds.open(lazyds.Images(folder)), small())


@pytest.fixture(scope="module")
def inception(tmp_path_factory):
    """A seeded Inception v3 whose features depend on the image, and a file of its weights."""
    models = pytest.importorskip("torchvision.models")
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model = models.Inception3(init_weights=False).eval()
        for layer in model.modules():
            if isinstance(layer, torch.nn.Conv2d):
                torch.nn.init.kaiming_normal_(layer.weight)
    # The published file is older than these counters.
    state = {k: v for k, v in model.state_dict().items() if "num_batches_tracked" not in k}
    torch.save(state, path := tmp_path_factory.mktemp("weights") / "inception.pth")
    yield model, path
    path.unlink()


@pytest.mark.slow
def test_inception_is_wired_as_in_biggan(inception):
    (model, path), pooled, state = inception, [], torch.get_rng_state()
    images = noise(2, 16)
    images[1] //= 3
    result = moments(dataset(images), weights=path, version=1)
    assert torch.equal(torch.get_rng_state(), state)
    x = torch.nn.functional.interpolate(
        standardized(images), 299, mode="bilinear", align_corners=True
    )
    with (
        model.Mixed_7c.register_forward_hook(lambda *args: pooled.append(args[2])),
        torch.no_grad(),
    ):
        probabilities = model(x).double().softmax(dim=1)
    assert result.sigma.shape == (2048, 2048) and result.sigma.max() > 1e-3
    assert_matches(result, pooled[0].mean(dim=(2, 3)))
    summed = result.score_sums[0, :, 2:].sum(axis=0)
    np.testing.assert_allclose(summed, probabilities.sum(dim=0), atol=1e-4)


def test_the_default_weights_come_through_torchvision(inception, tmp_path, monkeypatch):
    from torchvision.models import Inception_V3_Weights

    from lazyds.statistics.networks import Inception

    model, path = inception
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))

    def offline(*args, **options):
        raise OSError("no network")

    monkeypatch.setattr(torch.hub, "download_url_to_file", offline)
    url = Inception_V3_Weights.IMAGENET1K_V1.url
    with pytest.raises(lazyds.SourceError, match=f"Download {url} .* weights="):
        moments(dataset(noise(2)))
    os.link(path, downloaded := tmp_path / "hub" / "checkpoints" / url.rpartition("/")[2])
    assert torch.equal(Inception().fc.weight, model.fc.weight)
    downloaded.unlink()


class Planted:
    def __reduce__(self):
        return os.mkdir, ("ran",)


@pytest.mark.parametrize("content", [Planted(), {"fc.weight": torch.zeros(2)}, [1], b"damaged"])
def test_a_wrong_weights_file_is_named_and_runs_no_code(content, tmp_path, monkeypatch):
    pytest.importorskip("torchvision")
    monkeypatch.chdir(tmp_path)
    path = tmp_path / "wrong.pth"
    path.write_bytes(content) if isinstance(content, bytes) else torch.save(content, path)
    with pytest.raises(lazyds.SourceError, match=r"wrong\.pth"):
        moments(dataset(noise(2)), weights=path)
    assert not Path("ran").exists()


@pytest.mark.filterwarnings("ignore:Matrix is")
@pytest.mark.slow
def test_a_pretrained_network_on_real_photographs(shared_data, tmp_path):
    timm = pytest.importorskip("timm")
    model = timm.create_model("resnet18.a1_in1k", pretrained=True).eval()

    def network(images):
        features = model.forward_head(model.forward_features(images), pre_logits=True)
        return features, model.fc(features)

    def view(n, **options):
        source = lazyds.Images(shared_data / "photos", **options)
        return lazyds.select(lazyds.open(source), slice(n, None, 7))

    real, other = (moments(view(n), network, size=96, version=1) for n in (0, 1))
    with torch.no_grad():
        assert_matches(real, network(standardized(view(0, size=96).image.values))[0])
    root = pytest.importorskip("scipy.linalg").sqrtm(real.sigma @ other.sigma).real
    expected = np.square(real.mu - other.mu).sum() + np.trace(real.sigma + other.sigma - 2 * root)
    assert frechet_distance(real, other) == pytest.approx(expected, rel=1e-4)
    # Parts of three images cannot score above three, and those of static all look alike.
    static = moments(dataset(noise(20, 64)), network, version=1)
    assert static.inception_score()[0] < 1.3 < 2 < real.inception_score()[0] <= 3
    real.save(tmp_path / "photos.npz")
    assert Moments.load(tmp_path / "photos.npz").sources[0]["checksum"].startswith("sha256:")
