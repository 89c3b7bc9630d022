import warnings

import numpy as np
import pytest
import torch
from PIL import ExifTags, Image

from lazyds.errors import SourceError
from lazyds.imaging.decode import decode_image
from lazyds.torch.augment import jpeg
from lazyds.torch.augment.steps import CenterCrop, RandomResizedCrop
from tests.torch.augment.making import (
    boxes,
    by_pillow,
    chw,
    distance,
    encode,
    noise,
    resized,
    run,
    scene,
)

KINDS = {
    "4:4:4": {"subsampling": 0},
    "4:2:2": {"subsampling": 1},
    "4:2:0": {"subsampling": 2},
    "optimized": {"optimize": True, "quality": 100},
    "progressive": {"progressive": True},
    "restarts": {"restart_marker_rows": 1},
    "rgb": {"keep_rgb": True},
}


def opened(file):
    file = np.frombuffer(file, np.uint8)
    return file, jpeg.read_header(file)


@pytest.mark.parametrize("kind", [*KINDS, "grey"])
def test_stopping_at_any_row_gives_pillows_pixels(kind):
    data = encode(noise(67, 45, 3), **KINDS[kind]) if kind in KINDS else encode(noise(67, 45))
    expected, (file, header) = np.asarray(by_pillow(data)), opened(data)
    for rows in range(1, 68):
        pixels = jpeg.decode_rows(file, header, rows)
        assert np.array_equal(pixels[:rows, :, :3], expected[:rows])
        assert len(pixels) == (67 if kind in ("progressive", "restarts") else min(rows + 2, 67))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("shrink", [2, 4, 8])
def test_a_reduced_decode_gives_the_pixels_of_pillows_draft(kind, shrink, tmp_path):
    (tmp_path / "a.jpg").write_bytes(data := encode(noise(83, 61, 3), **KINDS[kind]))
    with Image.open(tmp_path / "a.jpg") as image:
        image.draft("RGB", (61 // shrink, 83 // shrink))
        expected = np.asarray(image)
    for rows in range(1, 83 // shrink + 1):
        pixels = jpeg.decode_rows(*opened(data), rows * shrink, shrink)
        assert np.array_equal(pixels[:rows, :, :3], expected[:rows])


def test_a_crop_decodes_only_the_rows_and_the_scale_it_needs(monkeypatch):
    decode, shapes = jpeg.simplejpeg.decode_jpeg, []

    def counted(*args, buffer, **options):
        shapes.append(buffer.shape[:2])
        return decode(*args, buffer=buffer, **options)

    monkeypatch.setattr(jpeg.simplejpeg, "decode_jpeg", counted)
    monkeypatch.setattr("lazyds.imaging.decode.ImageDecoder.decode", None)
    run([encode(scene(400, 100))], CenterCrop(32))
    run([encode(scene(256, 256))], RandomResizedCrop(64, scale=(1, 1), ratio=(1, 1)))
    assert shapes == [(252, 100), (64, 64)]


@pytest.mark.parametrize("size", [(1, 1), (4, 4), (7, 30), (30, 7), (8, 8), (17, 9)])
def test_tiny_files_at_a_reduced_scale(size):
    files = [encode(np.full((*size, 3), 200, np.uint8))] * 20
    assert (run(files, RandomResizedCrop(1)) == 200).all()


def test_the_format_does_not_move_the_crop():
    files = [encode(scene(301, 403, n), quality=95, subsampling=0) for n in range(12)]
    crop = RandomResizedCrop(32)
    assert {box.grid for box in boxes(crop, [(301, 403)] * 12)} >= {4, 8}
    lossless = [encode(by_pillow(file), "BMP") for file in files]
    assert distance(run(files, crop), run(lossless, crop).numpy()).mean() < 5


def test_files_of_one_size_give_a_tensor_and_others_a_list():
    files = [encode(scene(20, 30)), encode(scene(20, 30, 1), "PNG"), encode(scene(9, 30))]
    assert isinstance(run(files[:2]), torch.Tensor) and isinstance(run(files), list)
    for result in (run(files[:2]), run(files)):
        for tensor, file in zip(result, files, strict=False):
            assert tensor.is_contiguous() and np.array_equal(tensor, chw(by_pillow(file)))


@pytest.mark.parametrize("mode", ["L", "RGB", "RGBA"])
@pytest.mark.parametrize("turn", [False, True])
def test_mode_and_orientation_are_honoured(mode, turn):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    file = encode(scene(20, 40), exif=exif)
    expected = by_pillow(file).convert(mode).rotate(-90 * turn, expand=True)
    options = {"mode": mode, "exif_orientation": turn}
    assert np.array_equal(run([file], **options)[0], chw(expected))
    middle = (0, 10, 20, 30) if turn else (10, 0, 30, 20)
    assert np.array_equal(run([file], CenterCrop(20), **options)[0], chw(expected.crop(middle)))


@pytest.mark.parametrize("steps", [[], [CenterCrop(8)], [RandomResizedCrop(4)]])
@pytest.mark.parametrize("kept", [0, 1, 30, 700, -300, -20])
def test_a_truncated_file_raises_even_if_the_crop_is_whole(steps, kept):
    file = encode(noise(200, 24, 3))
    with pytest.raises(SourceError, match=r"photo-1\.jpg"):
        run([file, file[:kept]], *steps)


@pytest.mark.slow
def test_damaged_files_raise_or_decode_as_by_pillow():
    random, sound, raised = np.random.default_rng(0), encode(noise(96, 16, 3)), 0
    for _ in range(1500):
        file = bytearray(sound)
        # Past the JFIF segment, which holds no pixels.
        at = random.integers(20, len(file) - 1)
        file[at : at + 2] = random.choice([0xFF, random.integers(256)]), random.integers(256)
        if opened(file)[1] and opened(file)[1][:2] != (96, 16):
            continue
        with warnings.catch_warnings(action="ignore"):
            try:
                expected = chw(decode_image(bytes(file)))
            except SourceError:
                raised += 1
                with pytest.raises(SourceError, match=r"photo-0\.jpg"):
                    run([bytes(file)], CenterCrop(16))
                continue
        if expected.shape == (3, 96, 16):
            assert np.array_equal(run([bytes(file)], CenterCrop(16))[0], expected[:, 40:56])
    assert raised > 200


def test_a_header_past_the_pixel_limit_is_refused():
    file, header = opened(encode(scene(16, 16)))
    file = file.copy()
    file[header.height_at : header.height_at + 4] = 0xF0
    with pytest.raises(SourceError, match=r"photo-0\.jpg.*limit"):
        run([file.tobytes()], RandomResizedCrop(8))


@pytest.mark.slow
def test_real_files_decode_to_exactly_pillows_pixels(shared_data):
    for path in sorted((shared_data / "photos").iterdir()):
        assert np.array_equal(run([file := path.read_bytes()])[0], chw(by_pillow(file))), path
    for path in sorted((shared_data / "images").glob("*.jpg")):
        assert np.array_equal(run([file := path.read_bytes()])[0], chw(by_pillow(file))), path


@pytest.mark.parametrize("crop", [RandomResizedCrop(224), RandomResizedCrop(64), CenterCrop(128)])
@pytest.mark.slow
def test_real_crops_are_within_the_stated_tolerance(shared_data, crop):
    files = [path.read_bytes() for path in sorted((shared_data / "photos").iterdir())]
    images, reduced = [by_pillow(file) for file in files], []
    places = boxes(crop, [image.size[::-1] for image in images])
    for got, image, box in zip(run(files, crop), images, places, strict=True):
        error = distance(got, resized(image, box, crop.size))
        if box.grid == 1:
            assert error.max() <= 2
        else:
            reduced.append(error.mean())
    assert bool(reduced) == isinstance(crop, RandomResizedCrop)
    assert not reduced or (np.mean(reduced) < 2 and max(reduced) < 6)


def test_a_decoder_that_raises_before_it_fills_the_buffer_decodes_whole_files(monkeypatch):
    def decode_then_copy(data, colours, buffer, **options):
        buffer[:] = real(data, colours, **options)

    real, data = jpeg.simplejpeg.decode_jpeg, encode(noise(67, 45, 3))
    monkeypatch.setattr(jpeg.simplejpeg, "decode_jpeg", decode_then_copy)
    jpeg._can_stop_early.cache_clear()
    try:
        pixels = jpeg.decode_rows(*opened(data), 20)
    finally:
        jpeg._can_stop_early.cache_clear()
    assert np.array_equal(pixels[..., :3], np.asarray(by_pillow(data)))
