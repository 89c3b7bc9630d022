import hashlib
import shutil

import pytest

from lazyds.errors import MissingFileError, SourceError
from lazyds.fetch.locate import File, expand
from tests.fetch.parts import checksum, content, digest, fetch

NAMES = ["a/part-1.h5", "a/part-2.h5", "a/part-10.h5", "b/part-1.h5"]
SUMS = {name: checksum(name.encode()) for name in reversed(NAMES)}
IN_A = {name[2:]: value for name, value in SUMS.items() if name[0] == "a"}


@pytest.fixture
def folder(tmp_path):
    for name in [*NAMES, "a/._part-1.h5"]:
        path = tmp_path / "set" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(name.encode())
    return tmp_path / "set"


def locations(*arguments):
    return [file.location for file in expand(*arguments)]


@pytest.mark.parametrize("pattern", ["*/*.h5", "**/*.h5", "[ab]/part-*.h5", "?/*"])
def test_a_glob_is_in_natural_order_without_hidden_files(folder, pattern):
    assert locations(folder / pattern) == [str(folder / name) for name in NAMES]


def test_a_list_keeps_its_order_and_folders_pass_through(folder):
    named = [folder / "b", folder / NAMES[1], folder / NAMES[0]]
    assert locations(named) == list(map(str, named))
    assert expand(folder, SUMS) == [File(str(folder))]


def test_brackets_in_existing_names_are_plain(folder, monkeypatch):
    odd = folder.rename(folder.with_name("set [2024]"))
    (odd / "x[1].h5").touch()
    monkeypatch.chdir(odd)
    assert locations("x[1].h5") == [str(odd / "x[1].h5")]
    assert locations("b/*.h5") == [str(odd / "b" / "part-1.h5")]


@pytest.mark.parametrize("path", [[], "", [""]])
def test_an_empty_path_is_refused(path):
    with pytest.raises(SourceError, match="empty"):
        expand(path)


@pytest.mark.parametrize("declared", [None, SUMS])
def test_a_glob_that_matches_nothing_is_refused(folder, declared):
    with pytest.raises(MissingFileError, match=r"matches .*\*\.tar"):
        expand(folder / "*.tar", declared)


@pytest.mark.parametrize(
    ("pattern", "declared"),
    [
        ("*/*.h5", SUMS),
        ("**/*.h5", SUMS),
        ("a/*.h5", IN_A),
        ("a/*.h5", {f"./set/a/{name}": value for name, value in IN_A.items()}),
        ("b/*.h5", SUMS["b/part-1.h5"]),
    ],
)
def test_a_declared_glob_outlives_its_files(folder, pattern, declared):
    before = expand(folder / pattern, declared)
    assert [file.location for file in before] == locations(folder / pattern)
    shutil.rmtree(folder)
    after = expand(folder / pattern, declared)
    assert [file.checksum for file in after] == [file.checksum for file in before]
    assert after == before or isinstance(declared, str)


def test_a_lost_file_never_shortens_a_declared_set(folder):
    (folder / NAMES[1]).unlink()
    files = expand(folder / "a/*.h5", IN_A)
    assert [file.name for file in files] == ["part-1.h5", "part-2.h5", "part-10.h5"]
    with pytest.raises(MissingFileError, match=r"part-2\.h5"):
        fetch(files[1].location, files[1].checksum)
    for path in [folder / "a/part-1*.h5", [folder / NAMES[0], folder / NAMES[2]]]:
        with pytest.raises(SourceError, match=r"'part-2\.h5'.*short"):
            expand(path, IN_A)


def test_each_file_needs_one_entry_of_its_own(folder):
    with pytest.raises(SourceError, match=r"fits both"):
        expand([folder / NAMES[0], folder / NAMES[3]], {"part-1.h5": SUMS[NAMES[0]]})
    with pytest.raises(SourceError, match="one checksum, but the path names 3 files"):
        expand(folder / "a/*.h5", SUMS[NAMES[0]])
    (folder / "a/part-3.h5").touch()
    with pytest.raises(SourceError, match=r"no entry for .*part-3\.h5"):
        expand(folder / "a/*.h5", IN_A)


def test_one_file_finds_its_entry_among_many(folder):
    assert expand(folder / NAMES[3], SUMS | IN_A)[0].checksum == SUMS[NAMES[3]]


def test_an_http_query_is_no_glob():
    url = "http://me:p*ss@127.0.0.1:1/my%20data.h5.gz?a=*&b=[1]"
    (file,) = expand(url, {"my data.h5.gz": checksum(b"")})
    assert (file.location, file.name, file.stem) == (url, "my data.h5.gz", "my data")
    assert locations(url) == [url]


def test_an_http_glob_lists_the_server_unless_it_is_declared(folder, server):
    pytest.importorskip("aiohttp")
    (folder / "a/part-11 b.h5").write_bytes(b"spaced")
    declared = IN_A | {"part-11 b.h5": checksum(b"spaced")}
    listed = locations(server.url("set/a/*.h5"))
    assert listed == [server.url(f"set/{name}") for name in [*NAMES[:3], "a/part-11 b.h5"]]
    assert content(fetch(listed[-1])) == b"spaced"
    server.stop()
    assert locations(server.url("set/a/*.h5"), declared) == listed


@pytest.mark.parametrize("algorithm", sorted(hashlib.algorithms_guaranteed))
def test_every_algorithm_works_in_any_spelling(folder, algorithm):
    hasher = hashlib.new(algorithm, NAMES[0].encode())
    digits = hasher.hexdigest(*([] if hasher.digest_size else [20]))
    written = f" {algorithm.replace('_', '-').replace('sha2', 'sha-2')}:{digits}\n".upper()
    assert content(fetch(folder / NAMES[0], written)) == NAMES[0].encode()
    assert digest(folder / NAMES[0], written).checksum == f"{algorithm}:{digits}"


@pytest.mark.parametrize(
    ("written", "cause"),
    [
        ("0" * 32, "Write the algorithm"),
        ("", "Write the algorithm"),
        ("md5:" + "z" * 32, "Write the algorithm"),
        ("crc32:00000000", "hashlib lacks"),
        ("sha256:" + "0" * 32, "has 32 hex digits, but sha256 gives 64"),
    ],
)
def test_a_malformed_checksum_is_explained(written, cause):
    for declared in [(written, None), ({"x.h5": written}, None), (None, written)]:
        with pytest.raises(SourceError, match=cause):
            expand("x.h5", *declared)
