import h5py
import numpy as np
import pytest

import lazyds
from lazyds.cli import main
from lazyds.errors import MissingFileError, SourceError
from lazyds.fetch.locate import expand
from tests.fetch.parts import checksum
from tests.sources.images.making import labels_of, picture, write_tar


def names(*arguments):
    return [file.name for file in expand(*arguments)]


@pytest.mark.parametrize(
    ("written", "expected"),
    [
        ("a-{008..010}.tar", ["a-008.tar", "a-009.tar", "a-010.tar"]),
        ("{9..11}", ["9", "10", "11"]),
        ("{0..10}", [str(number) for number in range(11)]),
        ("{10..08}", ["10", "09", "08"]),
        ("{0..1}-{4..5}", ["0-4", "0-5", "1-4", "1-5"]),
        ("{3..3}", ["3"]),
        ("{a,b}{1..}{x}", ["{a,b}{1..}{x}"]),
    ],
)
def test_ranges_expand_as_in_a_shell(tmp_path, written, expected):
    assert names(tmp_path / written) == expected


def test_braces_that_are_in_a_name_are_plain(tmp_path):
    (folder := tmp_path / "{1..2}").mkdir()
    for name in ["a{0..1}", "b0.h5", "b1.h5"]:
        (folder / name).touch()
    assert names(folder / "a{0..1}") == names(folder / "a*") == ["a{0..1}"]
    assert names(folder / "b{1..0}.*") == ["b1.h5", "b0.h5"]


def test_too_many_paths_are_refused():
    with pytest.raises(SourceError, match="limit is 1,000,000"):
        expand("{0..99999}/{0..99999}.tar")


def test_each_source_and_the_command(tmp_path, capsys):
    for number in range(3):
        write_tar(tmp_path / f"{number:02}.tar", {"a.png": picture(), "a.cls": b"%d" % number})
        np.save(tmp_path / f"{number:02}.npy", [number])
        with h5py.File(tmp_path / f"{number:02}.h5", "w") as file:
            file["data"] = [number]
    assert labels_of(lazyds.open(tmp_path / "{01..02}.tar")) == [1, 2]
    for suffix in ("h5", "npy"):
        assert lazyds.open(f"{tmp_path}/{{02..01}}.{suffix}")["data"].values.tolist() == [2, 1]
    assert not main(["info", f"{tmp_path}/{{00..02}}.h5"])
    assert "(sample: 3)" in capsys.readouterr().out
    with pytest.raises(MissingFileError, match=r"03\.tar"):
        lazyds.open(tmp_path / "{00..03}.tar")


def test_urls(tmp_path, server):
    (tmp_path / "real{1..2}.h5").touch()
    base = server.url("data.h5").removesuffix("data.h5")
    assert names(base + "real{1..2}.h5") == ["real{1..2}.h5"]
    found = expand(base + "part{1..2}.h5?key=1")
    assert [file.location for file in found] == [f"{base}part{n}.h5?key=1" for n in (1, 2)]


def test_declared_names_take_no_request(server):
    sums = {f"{number}.tar": checksum(bytes(number)) for number in (1, 2)}
    url = server.url("data.h5").replace("data.h5", "{1..2}.tar")
    assert [file.checksum for file in expand(url, sums)] == list(sums.values())
    assert not server.requests
    with pytest.raises(SourceError, match="would be short"):
        expand(url, sums | {"3.tar": checksum(b"")})
