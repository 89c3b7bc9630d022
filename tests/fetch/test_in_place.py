"""`open(download=False)`, against the same files on disk."""

import gzip
import json
import pickle
import zipfile

import fsspec
import h5py
import numpy as np
import pytest
import xarray as xr

import lazyds
from tests.fetch.parts import checksum
from tests.http_server import Fault
from tests.sources.images.making import caches_in, picture, write_tar, write_zip

FIELDS = {"image": "*.png", "label": "*.cls"}


def noise(seed, *shape):
    return np.random.default_rng(seed).integers(0, 256, shape, np.uint8)


def write_arrays(path, seed=0):
    with h5py.File(path, "w", userblock_size=512 * (path.suffix == ".mat")) as file:
        file["plain"] = noise(seed, 12, 50)
        file.create_dataset("chunked", data=noise(seed, 12, 50), chunks=(2, 50))
        file.create_dataset("packed", data=noise(seed, 12, 9000), chunks=(2, 9000), compression=1)
        file["text"] = [f"row {seed + row}" for row in range(12)]
        ragged = file.create_dataset("ragged", (12,), h5py.vlen_dtype(np.uint8))
        ragged[:] = [noise(seed, row + 1) for row in range(12)]


def write_records(path, seed=0):
    with h5py.File(path, "w") as file:
        for record in range(4):
            file[f"{record}/state"] = noise(seed + record, 2 + record, 5)
            file.create_dataset(
                f"{record}/act", data=noise(seed + record, 2 + record, 2), compression=1
            )


def members(seed):
    files = {f"{n}.png": picture(seed + n) for n in range(12)}
    return files | {f"{n}.cls": b"%d" % ((seed + n) % 10) for n in range(12)}


WRITERS = {
    "a.h5": write_arrays,
    "a.mat": write_arrays,
    "records.h5": write_records,
    "a.tar": lambda path, seed=0: write_tar(path, members(seed)),
    "a.zip": lambda path, seed=0: write_zip(path, members(seed), zipfile.ZIP_DEFLATED),
}
WRITERS["bare"] = WRITERS["a.tar"]
each_file = pytest.mark.parametrize("name", ["a.h5", "records.h5", "a.tar", "a.zip"])


def assert_same(found, expected):
    origins = [name for name in expected.coords if name.endswith("_origin")]
    xr.testing.assert_equal(found.drop_vars(origins), expected.drop_vars(origins))


def moved(server):
    return sum(request.length for request in server.gets)


@pytest.mark.parametrize("name", WRITERS)
def test_a_bare_url_gives_what_the_file_does(tmp_path, cache_dir, server, name):
    WRITERS[name](tmp_path / name)
    ds = lazyds.open(server.url(name), download=False)
    assert_same(pickle.loads(pickle.dumps(ds)), lazyds.open(tmp_path / name))
    assert all(request.range for request in server.gets if request.path == f"/{name}")
    assert not (cache_dir / "stages/download").exists()


def test_the_xarray_backend_takes_the_option(tmp_path, cache_dir, server):
    write_arrays(tmp_path / "a")
    ds = xr.open_dataset(server.url("a"), engine="lazyds", download=False, decode_cf=False)
    assert np.array_equal(ds["plain"], noise(0, 12, 50))
    assert not (cache_dir / "stages/download").exists()


@each_file
def test_an_fsspec_store(tmp_path, name):
    WRITERS[name](tmp_path / name)
    url, system = f"memory://{tmp_path.name}/{name}", fsspec.filesystem("memory")
    system.pipe(url, (tmp_path / name).read_bytes())
    try:
        assert_same(lazyds.open(url, download=False), lazyds.open(tmp_path / name))
    finally:
        system.rm(url)


def test_samples_from_shards_of_both_kinds_and_places(tmp_path, server):
    write_tar(tmp_path / "0.tar", {"a.png": picture(1), "a.cls": b"1"})
    write_zip(tmp_path / "1.zip", {"b.png": picture(2), "b.cls": b"2"})
    local = [tmp_path / "0.tar", tmp_path / "1.zip"]
    expected = lazyds.open(lazyds.Samples(local, FIELDS))
    for paths in ([server.url("0.tar"), server.url("1.zip")], [local[0], server.url("1.zip")]):
        assert_same(lazyds.open(lazyds.Samples(paths, FIELDS), download=False), expected)


@pytest.mark.parametrize("method", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
def test_arrays_in_a_zip_are_known_by_their_headers(tmp_path, server, method):
    with zipfile.ZipFile(tmp_path / "a.zip", "w", method) as archive:
        for number in range(4):
            with archive.open(f"{number}.npy", "w", force_zip64=True) as member:
                np.save(member, noise(number, 500, 500))
    ds = lazyds.open(lazyds.Samples(server.url("a.zip"), {"x": "*.npy"}), download=False)
    assert moved(server) < 200_000
    assert np.array_equal(ds["x"][2], noise(2, 500, 500))


def test_a_cache_for_each_remote_shard(tmp_path, server):
    for number in range(3):
        write_tar(tmp_path / f"{number}.tar", {"a.png": picture(number), "a.cls": b"1"})
    for last in (1, 2):
        server.requests.clear()
        ds = lazyds.open(f"{server.url()}{{0..{last}}}.tar", download=False)
        cached = lazyds.materialize(ds, per_file=True)
    assert cached["image"].values.tobytes() == b"".join(map(picture, range(3)))
    assert all(request.range for request in server.gets if request.status != 404)


def test_labels_are_still_downloaded(tmp_path, server):
    write_tar(tmp_path / "a.tar", {"a.png": picture()})
    (tmp_path / "labels.json").write_text(json.dumps({"a.png": 7}))
    source = lazyds.Images(server.url("a.tar"), labels=server.url("labels.json"))
    assert lazyds.materialize(lazyds.open(source, download=False))["label"].values.tolist() == [7]


@pytest.mark.parametrize(
    "layout", [{}, {"chunks": (1, 1000)}, {"chunks": (20, 1000), "compression": 1}], ids=str
)
def test_a_few_rows_move_few_bytes(tmp_path, server, layout):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        values = file.create_dataset("x", data=noise(0, 5000, 1000), **layout)[:]
    ds = lazyds.open(server.url("a.h5"), download=False)
    assert np.array_equal(ds["x"][[4000, 7, 2500]], values[[4000, 7, 2500]])
    assert np.array_equal(ds["x"][100:103], values[100:103])
    assert moved(server) < 250_000


@pytest.mark.parametrize("write", [write_tar, write_zip])
def test_an_index_is_made_once_and_holds_no_credential(tmp_path, cache_dir, server, write):
    write(tmp_path / "a", {f"{n}.png": picture(n, (100, 100)) for n in range(20)})
    for signature in ("first-secret", "later-secret"):
        server.requests.clear()
        source = lazyds.Images(f"{server.url('a')}?X-Amz-Signature={signature}")
        ds = lazyds.open(source, download=False)
        assert moved(server) < (tmp_path / "a").stat().st_size / 2
    assert moved(server) == 1
    assert lazyds.select(ds, [3])["image"].values.tobytes() == picture(3, (100, 100))
    assert all("later" in request.query for request in server.requests)
    assert not [p for p in cache_dir.rglob("*") if p.is_file() and b"secret" in p.read_bytes()]


def test_a_tar_of_small_files_takes_few_requests(tmp_path, server):
    write_tar(tmp_path / "a.tar", {f"{n}.png": bytes(5000) for n in range(1000)})
    assert lazyds.open(server.url("a.tar"), download=False).sizes["sample"] == 1000
    assert len(server.gets) < 40


@pytest.mark.slow
@each_file
def test_a_change_raises_and_the_next_opening_sees_it(tmp_path, server, name):
    WRITERS[name](tmp_path / name)
    old = lazyds.open(server.url(name), download=False)
    first = lazyds.materialize(old)
    WRITERS[name](tmp_path / name, 1)
    for variable in set(old.data_vars) & {"plain", "packed", "text", "state", "act", "image"}:
        with pytest.raises(lazyds.SourceError, match="has changed"):
            old[variable].compute()
    second = lazyds.materialize(lazyds.open(server.url(name), download=False))
    assert second.encoding["source"] != first.encoding["source"]
    assert_same(second, lazyds.open(tmp_path / name))


@pytest.mark.parametrize(
    ("name", "kind"),
    [("a.h5", lazyds.HDF5), ("records.h5", lazyds.Records), ("a.tar", lazyds.Images)],
)
def test_unverified_bytes_are_never_cached_under_a_checksum(
    tmp_path, cache_dir, server, name, kind
):
    WRITERS[name](tmp_path / name)
    source = kind(server.url(name), checksum=(declared := checksum(b"other bytes")))
    ds = lazyds.open(source, download=False)
    cached = lazyds.materialize(ds)
    lazyds.materialize(lazyds.select(ds, [1]))
    digest = declared.partition(":")[2].encode()
    assert not [p for p in cache_dir.rglob("*") if p.is_file() and digest in p.read_bytes()]
    with pytest.raises(lazyds.ChecksumError):
        lazyds.materialize(source)
    again = lazyds.materialize(lazyds.open(source, download=False))
    assert again.encoding["source"] == cached.encoding["source"]
    assert len(caches_in(cache_dir)) == 2


def test_a_failed_request_is_never_taken_for_an_absent_object(tmp_path, server):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        for name in "abc":
            file.create_dataset(name, data=noise(0, 3, 9000)).attrs["unit"] = name * 5000
    expected = lazyds.open(tmp_path / "a.h5")
    for sound in range(1, 30):
        server.faults.clear()
        server.fail(*[Fault()] * sound, Fault(status=403))
        try:
            ds = lazyds.open(lazyds.HDF5(f"{server.url('a.h5')}?try={sound}"), download=False)
        except lazyds.SourceError as error:
            assert "403" in str(error)
            continue
        assert server.faults
        server.faults.clear()
        xr.testing.assert_identical(ds, expected)
        break
    assert 3 < sound < 29


@pytest.mark.parametrize(
    ("name", "kind", "cause"),
    [
        ("a.h5.gz", str, "gzip"),
        ("a.h5.gz", lazyds.HDF5, "gzip"),
        ("a.tar.gz", str, "gzip"),
        ("a.npy", str, "only HDF5"),
    ],
)
def test_what_cannot_be_read_in_place_is_refused(tmp_path, server, name, kind, cause):
    (tmp_path / name).write_bytes(gzip.compress(noise(0, 500_000)))
    with pytest.raises(lazyds.SourceError, match=f"{cause}.*leaving out download=False"):
        lazyds.open(kind(server.url(name)), download=False)
    assert moved(server) < 120_000


def test_a_cut_file_and_a_link_are_named(tmp_path, server):
    write_arrays(path := tmp_path / "a.h5")
    path.write_bytes(path.read_bytes()[:50_000])
    with pytest.raises(lazyds.SourceError, match=r"HDF5 cannot read http.*a\.h5"):
        lazyds.open(server.url("a.h5"), download=False)
    write_arrays(path)
    with h5py.File(tmp_path / "b.h5", "w") as file:
        file["x"] = h5py.ExternalLink(str(path), "plain")
    with pytest.raises(lazyds.SourceError, match="not followed"):
        lazyds.open(lazyds.HDF5(server.url("b.h5")), download=False)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_both_adapters_with_workers(tmp_path, server):
    torch = pytest.importorskip("torch")
    from lazyds.torch import MapDataset, StreamDataset

    keys = {"a.h5": "packed", "records.h5": "act", "a.tar": "image", "a.zip": "image"}
    remote, local = [], []
    for name, key in keys.items():
        WRITERS[name](tmp_path / name)
        for found, path in [(remote, server.url(name)), (local, tmp_path / name)]:
            source = lazyds.Images(path, size=4) if key == "image" else path
            found.append(lazyds.open(source, download=False)[[key]].rename({key: "x"}))
    expected = sorted(row.tobytes() for ds in local for row in ds["x"].values)
    # The parent's connections are open when the workers start.
    remote[0]["x"].compute()
    chain = torch.utils.data.ChainDataset([StreamDataset(ds, batch_size=4) for ds in remote])
    joined = torch.utils.data.ConcatDataset([MapDataset(ds) for ds in remote])
    options = {"batch_size": None, "num_workers": 1}
    batches = torch.utils.data.DataLoader(chain, **options)
    assert sorted(row.numpy().tobytes() for each in batches for row in each["x"]) == expected
    items = torch.utils.data.DataLoader(pickle.loads(pickle.dumps(joined)), **options)
    assert sorted(item["x"].numpy().tobytes() for item in items) == expected
