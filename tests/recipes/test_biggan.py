import pickle
import subprocess
import sys

import h5py
import numpy as np
import pytest
from PIL import Image

import lazyds
from lazyds.recipes import biggan
from tests.sources.hdf5.arrays.oracle import write

torch = pytest.importorskip("torch")
vision = pytest.importorskip("torchvision")

NORMALIZE = vision.transforms.Compose(
    [vision.transforms.ToTensor(), vision.transforms.Normalize([0.5] * 3, [0.5] * 3)]
)


@pytest.fixture
def root(tmp_path):
    rng = np.random.default_rng(0)
    names = ["n10/b.jpg", "n10/deep/a.PNG", "n2/10.png", "n2/9.bmp", "N3/x.JPEG"]
    sizes = [(50, 41), (40, 77), (33, 33), (20, 23), (300, 400)]
    for name, size in zip(names, sizes, strict=True):
        path = tmp_path / "ImageNet" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(rng.integers(0, 256, (*size, 3), np.uint8)).save(path)
    (tmp_path / "ImageNet" / "empty").mkdir()

    for folder, meta, batches, prefix in [
        ("cifar-10-batches-py", "batches.meta", [f"data_batch_{n}" for n in range(1, 6)], [""]),
        ("cifar-100-python", "meta", ["train"], ["fine_", "coarse_"]),
    ]:
        (place := tmp_path / "cifar" / folder).mkdir(parents=True)
        (place / meta).write_bytes(pickle.dumps({f"{p}label_names": ["a", "b"] for p in prefix}, 2))
        for batch in batches:
            content = {f"{p}labels": [1, 0] for p in prefix}
            content["data"] = np.tile(np.arange(1, 251, dtype="u1"), 25)[:6144].reshape(2, 3072)
            (place / batch).write_bytes(pickle.dumps(content, 4))

    pixels = rng.integers(0, 256, (4, 3, 32, 32), np.uint8)
    write(tmp_path / "ILSVRC32.hdf5", imgs=pixels, labels=[3, 1, 999, 0])
    return tmp_path


def assert_same(dataset, expected):
    assert len(dataset) == len(expected)
    for number, (image, label) in enumerate(expected):
        found = dataset[number]
        assert found[0].dtype == torch.float32 and torch.equal(found[0], image)
        assert found[1] == label


def folder_oracle(root, size):
    def prepare(image):
        square = vision.transforms.functional.center_crop(image, min(image.size))
        return NORMALIZE(vision.transforms.Resize(size)(square))

    return list(vision.datasets.ImageFolder(root / "ImageNet", prepare, allow_empty=True))


@pytest.mark.parametrize(
    ("size", "options"), [(32, {}), (64, {"load_in_mem": True}), (128, {"cache": True}), (256, {})]
)
def test_folders_equal_torchvisions(root, size, options):
    assert_same(biggan.dataset(f"I{size}", root, **options), folder_oracle(root, size))


@pytest.mark.parametrize("load_in_mem", [False, True])
def test_hdf5_equals_biggans_arithmetic(root, load_in_mem):
    with h5py.File(root / "ILSVRC32.hdf5") as file:
        images = ((torch.from_numpy(file["imgs"][:]).float() / 255) - 0.5) * 2
    dataset = biggan.dataset("I32_hdf5", root, load_in_mem=load_in_mem)
    assert_same(dataset, list(zip(images, [3, 1, 999, 0], strict=True)))
    batch, labels = next(iter(torch.utils.data.DataLoader(dataset, batch_size=4)))
    assert torch.equal(batch, images) and labels.dtype == torch.int64


def test_an_exported_folder_equals_the_folder(root):
    lazyds.to_hdf5(biggan.open("I64", root), root / "ILSVRC64.hdf5", compression="lzf")
    assert_same(biggan.dataset("I64_hdf5", root), folder_oracle(root, 64))


def test_legacy_darkening_equals_torchs_arithmetic(root):
    with h5py.File(
        lazyds.to_hdf5(biggan.open("I32", root), root / "a.h5", legacy_darkening=True)
    ) as file:
        floats = torch.stack([image for image, _ in folder_oracle(root, 32)])
        np.testing.assert_array_equal(file["imgs"][:], (255 * ((floats + 1) / 2.0)).byte())


@pytest.mark.parametrize(("name", "batches"), [("C10", 5), ("C100", 1)])
def test_cifar(root, name, batches):
    data = np.tile(np.arange(1, 251, dtype="u1"), 25)[:6144].reshape(2, 3, 32, 32)
    images = [NORMALIZE(each.transpose(1, 2, 0).copy()) for each in data]
    assert_same(biggan.dataset(name, root), list(zip(images, [1, 0], strict=True)) * batches)


@pytest.mark.parametrize("load_in_mem", [False, True])
@pytest.mark.parametrize(("name", "least"), [("I32", 5), ("I32_hdf5", 2), ("C10", 5)])
def test_augmentation_is_never_frozen(root, name, least, load_in_mem):
    torch.manual_seed(0)
    dataset = biggan.dataset(name, root, augment=True, load_in_mem=load_in_mem)
    images = torch.stack([dataset[0][0] for _ in range(30)])
    assert images.shape[1:] == (3, 32, 32) and images.abs().max() <= 1
    assert len(images.unique(dim=0)) >= least
    if name == "I32_hdf5":
        plain = biggan.dataset(name, root)[0][0]
        assert all(each.equal(plain) or each.equal(plain.flip(2)) for each in images)


def test_bad_input(root, tmp_path):
    with pytest.raises(lazyds.SourceError, match=r"no dataset 'I512'.*I128_hdf5"):
        biggan.dataset("I512", root)
    for name in biggan.PRESETS:
        with pytest.raises(lazyds.MissingFileError, match="data_root"):
            biggan.dataset(name, tmp_path / "elsewhere")
    assert not (tmp_path / "elsewhere").exists()
    (root / "ILSVRC32.hdf5").rename(root / "ILSVRC64.hdf5")
    with pytest.raises(lazyds.DatasetError, match=r"\(3, 64, 64\).*\(3, 32, 32\)"):
        biggan.dataset("I64_hdf5", root)


@pytest.mark.slow
def test_opening_needs_no_torch():
    code = "import sys, lazyds.recipes.biggan; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
