import dataclasses
import itertools
import pickle
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
import torch
from PIL import Image

import lazyds
from lazyds.errors import DatasetError
from lazyds.torch import StreamDataset
from lazyds.torch.augment import jpeg, kernels
from lazyds.torch.augment.steps import (
    Box,
    CenterCrop,
    Flip,
    Normalize,
    PadCrop,
    RandomResizedCrop,
    RandomSquareCrop,
)
from tests.sources.images.making import write_tar
from tests.torch.augment.making import (
    boxes,
    chw,
    distance,
    encode,
    for_files,
    noise,
    resized,
    run,
    scene,
    seeds,
)


@pytest.mark.parametrize(
    ("make", "argument"),
    [
        (lambda: RandomResizedCrop(0), "size"),
        (lambda: RandomResizedCrop((8, 8)), "size"),
        (lambda: RandomSquareCrop(8.5), "size"),
        (lambda: RandomResizedCrop(8, scale=(0.9, 0.1)), "scale"),
        (lambda: RandomResizedCrop(8, scale=(8, 100)), "scale"),
        (lambda: RandomResizedCrop(8, scale=0.5), "scale"),
        (lambda: RandomResizedCrop(8, ratio=(0, 1)), "ratio"),
        (lambda: CenterCrop(8, fraction=87.5), "fraction"),
        (lambda: PadCrop(8, padding=-1), "padding"),
        (lambda: Flip(float("nan")), "p"),
        (lambda: Flip("horizontal"), "p"),
        (lambda: Normalize(0.5, 0), "std"),
        (lambda: Normalize((0.1, 0.2, 0.3), (1, 1)), "std"),
        (lambda: Normalize((123.7, 116.3, 103.5), 58), "mean"),
        (lambda: Normalize([], 1), "mean"),
    ],
)
def test_bad_arguments_are_named(make, argument):
    with pytest.raises(ValueError, match=f"'s {argument} must be"):
        make()


def test_descriptions_are_frozen_values():
    step = Normalize(np.array([0.5, 0.25, 0.5]), torch.tensor([0.25]))
    assert {step} == {Normalize([0.5, 0.25, 0.5], 0.25)} == {pickle.loads(pickle.dumps(step))}
    with pytest.raises(dataclasses.FrozenInstanceError):
        step.mean = 0


@pytest.mark.parametrize(
    ("steps", "decode", "error", "message"),
    [
        ([Normalize(0, 1), Flip()], "tensor", ValueError, "Normalize last"),
        ([CenterCrop(8), RandomResizedCrop(4)], "tensor", ValueError, "one crop that resizes"),
        ([PadCrop(8), CenterCrop(4)], "tensor", ValueError, "nothing but Flip"),
        ([Flip], "tensor", TypeError, "instances"),
        ([torch.nn.Identity()], "tensor", TypeError, "transform="),
        ([Normalize(0, 1)], "pil", ValueError, "cannot hold the floats"),
        ([Flip()], None, ValueError, "needs pixels"),
        ([Normalize((0, 0), 1)], "tensor", DatasetError, "2 channels, but the images have 3"),
        ([], "numpy", ValueError, "decode must be"),
    ],
)
def test_what_cannot_be_honoured_is_refused_at_once(steps, decode, error, message):
    with pytest.raises(error, match=message):
        for_files(*steps, decode=decode)


@pytest.mark.parametrize("size", [(375, 500), (40, 400), (300, 20)])
@pytest.mark.slow
def test_random_resized_crops_are_distributed_as_torchvisions(size):
    transforms = pytest.importorskip("torchvision.transforms")
    stats = pytest.importorskip("scipy.stats")
    crop, image = RandomResizedCrop(224), Image.new("L", size[::-1])
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        theirs = [
            transforms.RandomResizedCrop.get_params(image, crop.scale, crop.ratio)
            for _ in range(1000)
        ]
    ours = np.array(boxes(crop, [size] * 4000))[:, :4]
    assert (ours[:, :2] >= 0).all() and (ours[:, :2] + ours[:, 2:] <= size).all()
    for mine, other in zip(ours.T, np.array(theirs).T, strict=True):
        assert stats.ks_2samp(mine, other, method="asymp").pvalue > 0.001


@pytest.mark.parametrize(("extra", "offset"), [(1, 0), (3, 2), (5, 2), (7, 4)])
def test_the_centre_crop_rounds_as_biggans(extra, offset):
    wide = noise(1, 3, 8, 8 + extra)
    assert np.array_equal(run(wide, CenterCrop(8)), wide[..., offset : offset + 8])
    tall = wide.swapaxes(2, 3)
    assert np.array_equal(run(tall, CenterCrop(8)), tall[:, :, offset : offset + 8])


def test_a_fraction_takes_a_smaller_central_square():
    image = noise(1, 3, 32, 40)
    assert np.array_equal(run(image, CenterCrop(28, fraction=0.875)), image[..., 2:30, 6:34])


@pytest.mark.parametrize("axis", [2, 3])
def test_square_crops_slide_along_the_longer_side_to_its_end(axis):
    ramp = np.broadcast_to(np.arange(1, 8, dtype=np.uint8), (200, 3, 4, 7))
    crops = run(ramp.swapaxes(3, axis), RandomSquareCrop(4)).numpy().swapaxes(3, axis)
    assert set(crops[:, 0, 0, 0]) == {1, 2, 3, 4}
    assert (np.diff(crops, axis=3) == 1).all()


@pytest.mark.parametrize(("layout", "channels"), [("chw", 3), ("hwc", 3), ("hw", 1), ("chw", 1)])
@pytest.mark.parametrize("size", [1, 9, 64])
def test_resizing_is_within_two_levels_of_pillows(layout, channels, size):
    images, crop = noise(12, 37, 50, channels), RandomResizedCrop(size)
    stored = {"chw": images.transpose(0, 3, 1, 2), "hwc": images, "hw": images[..., 0]}[layout]
    result = run(stored, crop, layout=layout)
    assert result.is_contiguous()
    for got, image, box in zip(result, images, boxes(crop, [(37, 50)] * 12), strict=True):
        assert distance(got, resized(Image.fromarray(image.squeeze()), box, size)).max() <= 2


@pytest.mark.parametrize("channels", [1, 2, 3, 4, 5])
@pytest.mark.parametrize("planar", [False, True])
def test_resizing_regions_as_thin_as_one_pixel(channels, planar):
    for height, width, size in itertools.product([1, 2, 3, 9], repeat=3):
        planes = noise(channels, height, width)
        image = planes.transpose(1, 2, 0) if planar else planes.transpose(1, 2, 0).copy()
        for got, plane in zip(kernels.resize(image, size).transpose(2, 0, 1), planes, strict=True):
            expected = resized(Image.fromarray(plane), Box(0, 0, height, width), size)[0]
            assert np.abs(got.astype(int) - expected).max() <= 2, (height, width, size)


def test_pad_crop_gives_every_window_on_the_padded_image():
    image = noise(3, 6, 7) | 1
    padded = np.pad(image, ((0, 0), (2, 2), (2, 2)))
    windows = {padded[:, y : y + 6, x : x + 6].tobytes() for y in range(5) for x in range(6)}
    crops = run(np.stack([image] * 600), PadCrop(6, padding=2))
    assert crops.is_contiguous()
    assert {crop.numpy().tobytes() for crop in crops} == windows


def test_a_window_larger_than_the_image_names_it():
    files = [encode(scene(20, 20)), encode(scene(9, 30))]
    assert run(files, PadCrop(16)).shape == (2, 3, 16, 16)
    with pytest.raises(DatasetError, match=r"photo-1.jpg, which is 30 wide and 9 high"):
        run(files, PadCrop(20))


@pytest.mark.parametrize("width", [5, 6, 12, 32])
@pytest.mark.parametrize("p", [0, 0.25, 1])
def test_flip_mirrors_its_share_of_the_images(width, p):
    images = noise(800, 3, 20, width)
    result = run(images, Flip(p)).numpy()
    flipped = (result == images[..., ::-1]).all(axis=(1, 2, 3))
    assert np.array_equal(result[~flipped], images[~flipped])
    assert flipped.mean() == pytest.approx(p, abs=0.05 if 0 < p < 1 else 0)


def test_large_images_are_flipped_too():
    images = noise(6, 3, 224, 228)
    flipped = (run(images, Flip()).numpy() == images[..., ::-1]).all(axis=(1, 2, 3))
    assert 0 < flipped.sum() < 6
    assert np.array_equal(run(images, Flip())[~flipped], images[~flipped])


def test_a_flip_ahead_of_the_crop_happens_first():
    images = noise(2, 3, 8, 11)
    assert np.array_equal(run(images, Flip(1), CenterCrop(8)), images[..., ::-1][..., 2:10])
    assert np.array_equal(run(images, CenterCrop(8), Flip(1)), images[..., 2:10][..., ::-1])


@pytest.mark.parametrize(
    ("mean", "std"), [(0.5, 0.5), ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))]
)
def test_normalize_has_the_bits_of_biggans_and_torchvisions(mean, std):
    images = noise(100, 3, 32, 32)
    shift, scale = (torch.tensor(each).reshape(-1, 1, 1) for each in (mean, std))
    result = run(images, Normalize(mean, std))
    assert result.dtype == torch.float32
    assert torch.equal(result, (torch.from_numpy(images).float() / 255 - shift) / scale)


@pytest.mark.parametrize(
    "steps",
    [[RandomResizedCrop(16), PadCrop(16, 2), Flip(), Normalize(0.5, 0.5)], [Flip(), PadCrop(24)]],
)
def test_pixels_depend_on_the_image_and_its_seed_alone(steps):
    files = [encode(scene(30 + n, 70 - n, n), "PNG" if n % 3 else "JPEG") for n in range(24)]
    files, numbers = [np.frombuffer(file, np.uint8) for file in files], seeds(24)
    pixels = for_files(*steps)
    whole, copy = pixels(files, numbers, str), pickle.loads(pickle.dumps(pixels))
    with ThreadPoolExecutor(4) as pool:
        singly = list(pool.map(lambda n: copy([files[n]], numbers[n : n + 1], str), range(24)))
    assert torch.equal(torch.cat(singly), whole)
    assert torch.equal(pixels(files[::-1], numbers[::-1], str).flip(0), whole)
    assert not torch.equal(pixels(files, seeds(24, seed=1), str), whole)


def test_files_and_arrays_get_the_same_augmentation():
    images, steps = noise(10, 60, 45, 3), [RandomResizedCrop(12), Flip()]
    files = [encode(image, "PNG") for image in images]
    assert torch.equal(run(files, *steps), run(images, *steps, layout="hwc"))


@pytest.mark.parametrize(("channels", "mode"), [(1, "L"), (3, "RGB"), (4, "RGBA")])
def test_pil_images_hold_the_same_pixels(channels, mode):
    images, steps = noise(4, channels, 20, 30), [CenterCrop(8), Flip()]
    for image, tensor in zip(run(images, *steps, decode="pil"), run(images, *steps), strict=True):
        assert image.mode == mode
        assert np.array_equal(chw(image), tensor)


def test_without_augmentation_only_the_axes_move():
    images = noise(2, 5, 6, 3)
    assert np.array_equal(run(images, layout="hwc"), images.transpose(0, 3, 1, 2))
    assert np.array_equal(run(images[..., 0], layout="hw"), images[:, None, ..., 0])
    assert np.array_equal(run(images, layout="hwc", decode=None), images)
    assert run([b"as stored"], decode=None)[0].numpy().tobytes() == b"as stored"


def test_a_tiny_image_still_gives_a_crop():
    assert RandomResizedCrop(8, ratio=(3, 4)).box(1, 1, [0.5] * 22) == Box(0, 0, 1, 1)
    assert (run(np.full((1, 3, 1, 1), 77, np.uint8), RandomResizedCrop(8)) == 77).all()


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux forks safely")
def test_forked_workers_give_the_same_pixels_after_the_parent_used_its_threads():
    images, steps = noise(4, 3, 150, 200), [RandomResizedCrop(128), Flip(), Normalize(0.5, 0.5)]
    expected = run(images, *steps)
    assert expected.abs().max() <= 1
    loader = torch.utils.data.DataLoader(
        range(2),
        num_workers=2,
        multiprocessing_context="fork",
        collate_fn=lambda rows: run(images, *steps),
        timeout=60,
    )
    assert [torch.equal(batch, expected) for batch in loader] == [True, True]


@pytest.mark.skipif(
    sys.platform != "linux" or not torch.backends.cpu.get_cpu_capability().startswith("AVX"),
    reason="it lists Linux's threads, and on other processors torch resizes with its pool",
)
def test_torchs_thread_pool_is_neither_started_nor_resized():
    def threads_started():
        # OpenMP gives each thread a team of its own, so a new thread has none yet.
        before = {thread.id for thread in psutil.Process().threads()}
        steps = RandomResizedCrop(224), PadCrop(224), Flip(), Normalize(0.5, 0.5)
        run([encode(noise(300, 400, 3)), encode(noise(300, 400, 3), "PNG")], *steps)
        run(noise(2, 3, 300, 400), *steps)
        run(noise(2, 224, 400), CenterCrop(224), layout="hw")
        run(noise(2, 300, 400), *steps, layout="hw")
        return {thread.id for thread in psutil.Process().threads()} - before

    threads = torch.get_num_threads()
    torch.set_num_threads(4)
    try:
        with ThreadPoolExecutor(1) as pool:
            assert not pool.submit(threads_started).result()
            assert pool.submit(torch.get_num_threads).result() == torch.get_num_threads() == 4
    finally:
        torch.set_num_threads(threads)


@pytest.mark.parametrize("steps", [[], [Normalize(0, 1)]])
def test_a_batch_that_is_kept_is_not_overwritten_by_later_ones(steps):
    pipeline = for_files(CenterCrop(600), *steps)

    def batch(value):
        file = np.frombuffer(encode(np.full((8, 8, 3), value, np.uint8), "PNG"), np.uint8)
        return pipeline([file] * 4, seeds(4), str)

    kept, address = batch(0)[1:], batch(255).data_ptr()
    later = batch(255)
    assert later.data_ptr() == address and later.all() and not kept.any()


@pytest.mark.parametrize("augment", [[], [RandomResizedCrop(16), Flip()]])
def test_the_threads_of_a_stream_share_its_last_batch(augment, tmp_path, monkeypatch):
    files = {f"a/{n}.jpg": encode(noise(40, 30, 3, seed=n)) for n in range(40)}
    ds = lazyds.open(lazyds.Images(write_tar(tmp_path / "a.tar", files)))
    (alone,) = StreamDataset(ds, 40, augment=augment, threads=0)
    decode_rows, threads = jpeg.decode_rows, set()

    def slowly(*args):
        threads.add(threading.get_ident())
        time.sleep(0.01)
        return decode_rows(*args)

    monkeypatch.setattr(jpeg, "decode_rows", slowly)
    (shared,) = StreamDataset(ds, 40, augment=augment, threads=2)
    assert len(threads) == 2 and torch.equal(shared["image"], alone["image"])
