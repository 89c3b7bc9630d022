import hashlib
import io
import pickle
import struct

import numpy as np
import pytest

import lazyds
from lazyds.sources.unpickling import unpickle
from tests.sources.images.making import labels_of, write_folder, write_tar


def python2(value):
    """Pickle opcodes as Python 2's cPickle wrote them, with bytes as its `str`."""
    if isinstance(value, str):
        return python2(value.encode())
    if isinstance(value, bytes):
        return b"T" + struct.pack("<i", len(value)) + value
    if isinstance(value, int):
        return b"J" + struct.pack("<i", value)
    if isinstance(value, list):
        return b"](" + b"".join(map(python2, value)) + b"e"
    if isinstance(value, dict):
        return b"}(" + b"".join(python2(k) + python2(v) for k, v in value.items()) + b"u"
    start = b"cnumpy.core.multiarray\n_reconstruct\ncnumpy\nndarray\nK\x00\x85U\x01b\x87R"
    dtype = b"cnumpy\ndtype\nU\x02u1K\x00K\x01\x87R(K\x03U\x01|NNN" + python2(-1) * 2 + b"K\x00tb"
    shape = b"(" + b"".join(map(python2, value.shape)) + b"t"
    return start + b"(K\x01" + shape + dtype + b"\x89" + python2(value.tobytes()) + b"tb"


def dumps(value):
    return b"\x80\x02" + python2(value) + b"."


RANDOM = np.random.default_rng(0)
DATA = RANDOM.integers(0, 256, (120, 3072), np.uint8)
LABELS = [*RANDOM.permutation(np.arange(100) % 10).tolist(), *range(10), *range(10)]
NAMES = [f"class {number}" for number in range(10)]


def batch(start, stop, key="labels", **more):
    return dumps({"batch_label": "x", "data": DATA[start:stop], key: LABELS[start:stop], **more})


TEN = {
    "cifar-10-batches-py/batches.meta": dumps({"label_names": NAMES, "num_vis": 3072}),
    "cifar-10-batches-py/test_batch": batch(100, 120),
    **{
        f"cifar-10-batches-py/data_batch_{n + 1}": batch(20 * n, 20 * n + 20)
        for n in (3, 0, 4, 1, 2)
    },
}
HUNDRED = {
    "cifar-100-python/meta": dumps({"fine_label_names": NAMES, "coarse_label_names": ["a", "b"]}),
    "cifar-100-python/train": batch(0, 100, "fine_labels", coarse_labels=[0, 1] * 50),
    "cifar-100-python/test": batch(100, 120, "fine_labels", coarse_labels=[1] * 20),
}


def assert_rows(ds, rows):
    assert ds["image"].dims == ("sample", "channel", "y", "x")
    np.testing.assert_array_equal(ds["image"], DATA[rows].reshape(-1, 3, 32, 32))
    assert labels_of(ds) == np.array(LABELS)[rows].tolist()
    assert ds.attrs["class_to_index"] == {name: number for number, name in enumerate(NAMES)}


def cifar(path, **options):
    return lazyds.open(lazyds.CIFAR(path, **options))


def test_the_made_files_are_what_pickle_reads():
    loaded = pickle.loads(TEN["cifar-10-batches-py/test_batch"], encoding="latin-1")
    np.testing.assert_array_equal(loaded["data"], DATA[100:])


@pytest.mark.parametrize("files", [TEN, HUNDRED], ids=["10", "100"])
def test_packed_unpacked_and_parent_folders(tmp_path, files):
    name = "cifar-10-python.tar.gz" if files is TEN else "cifar-100-python.tar.gz"
    archive = write_tar(tmp_path / "packed" / name, files, mode="w:gz")
    parent = write_folder(tmp_path / "cifar", files)
    for path in (archive, archive.parent, parent, next(parent.iterdir())):
        assert_rows(cifar(path), slice(100))
        assert_rows(cifar(path, split="test"), slice(100, 120))


def test_coarse_labels(tmp_path):
    ds = lazyds.materialize(lazyds.CIFAR(write_folder(tmp_path, HUNDRED)))
    assert ds["coarse_label"].values.tolist() == [0, 1] * 50
    assert ds.attrs["coarse_class_to_index"] == {"a": 0, "b": 1}


@pytest.mark.parametrize(("fraction", "seed"), [(0.2, 0), (0.2, 7), (0.8, 0), (0.35, 0)])
def test_the_validation_split_is_biggan_s(tmp_path, fraction, seed):
    np.random.seed(seed)
    drawn = []
    for number in range(10):
        rows = np.flatnonzero(np.array(LABELS[:100]) == number)
        drawn += rows[
            np.random.choice(len(rows), int(100 * fraction) // 10, replace=False)
        ].tolist()
    path, options = write_folder(tmp_path, TEN), {"validation_fraction": fraction, "seed": seed}
    state = np.random.get_state()
    assert_rows(lazyds.materialize(lazyds.CIFAR(path, split="validation", **options)), drawn)
    rest = [row for row in range(100) if row not in drawn]
    assert_rows(lazyds.materialize(lazyds.CIFAR(path, **options)), rest)
    np.testing.assert_equal(np.random.get_state(), state)


def test_a_declared_checksum_outlives_the_archive(tmp_path):
    path = write_tar(tmp_path / "c.tar.gz", TEN, mode="w:gz")
    source = lazyds.CIFAR(path, checksum="md5:" + hashlib.md5(path.read_bytes()).hexdigest())
    built = lazyds.materialize(source).encoding["source"]
    path.unlink()
    assert lazyds.materialize(source).encoding["source"] == built


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "lacks data_batch_2"),
        (batch(0, 20)[:500], "data_batch_2 in .* not a whole pickle"),
        (b"cbuiltins\nprint\n(S'ran'\ntR.", r"builtins\.print.*runs no code"),
        (dumps([1]), "not a CIFAR file"),
        (dumps({"data": DATA[:2, :100], "labels": [0, 1]}), "3072"),
        (dumps({"data": DATA[:2], "labels": [0]}), "each of its 2 images"),
        (dumps({"data": DATA[:2], "labels": [0, 10]}), "below 10"),
        (pickle.dumps({"data": np.array([None]), "labels": [0]}), "not of whole numbers"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_batch(tmp_path, content, message):
    files = {**TEN, "cifar-10-batches-py/data_batch_2": content}
    with pytest.raises(lazyds.SourceError, match=message):
        cifar(write_tar(tmp_path / "c.tar", {name: data for name, data in files.items() if data}))


def test_bad_paths_and_options(tmp_path):
    with pytest.raises(lazyds.SourceError, match="holds none of cifar-10-batches-py"):
        cifar(tmp_path)
    with pytest.raises(lazyds.SourceError, match="for Python"):
        cifar(write_tar(tmp_path / "binary.tar", {"cifar-10-batches-bin/data_batch_1.bin": b"x"}))
    with pytest.raises(lazyds.SourceError, match="0 images of each class"):
        cifar(write_folder(tmp_path, TEN), validation_fraction=0.01)
    with pytest.raises(lazyds.SourceError, match="both CIFAR-10 and CIFAR-100"):
        cifar(write_folder(tmp_path, HUNDRED))
    for options in ({"split": "val"}, {"split": "validation"}, {"validation_fraction": 1}):
        with pytest.raises(ValueError, match="validation"):
            lazyds.CIFAR(tmp_path, **options)


@pytest.mark.parametrize("protocol", range(6))
def test_arrays_from_every_protocol(protocol):
    for array in (DATA[:3], np.asfortranarray(DATA[:3]), np.arange(5, dtype=">i8")):
        found = unpickle(io.BytesIO(pickle.dumps({b"data": array}, protocol)), "it")
        np.testing.assert_array_equal(found[b"data"].values("it"), array)
