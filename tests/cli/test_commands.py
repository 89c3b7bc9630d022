import hashlib
import itertools
import json
import subprocess
import sys

import h5py
import numpy as np
import pytest
from PIL import Image

import lazyds
from lazyds.cli import main
from tests.making import flip_byte, numbered, run_python, shard_files, where, write_h5
from tests.sources.images.making import pictures, write_tar


@pytest.fixture
def run(capsys):
    def run(*args, status=0):
        assert main(list(map(str, args))) == status
        captured = capsys.readouterr()
        return json.loads(captured.out) if "--json" in args else captured.out + captured.err

    return run


@pytest.fixture
def tar(tmp_path):
    write_tar(tmp_path / "set.tar", pictures(["a/1.png", "b/2.png", "b/3.png"]))
    return tmp_path / "set.tar"


@pytest.mark.slow
def test_importing_lazyds_imports_nothing_optional():
    code = "import sys, lazyds.cli; print({'torch', 'matplotlib', 'pint'} & {*sys.modules})"
    assert run_python(code) == "set()"


@pytest.mark.slow
def test_the_demo_skips_its_rebuilds_and_leaves_nothing(cache_dir):
    command = [sys.executable, "-m", "lazyds", "demo"]
    shown = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert shown.count("the rebuild was skipped") == shown.count("equals(ds)\nTrue") == 2
    assert not list(cache_dir.iterdir())


def test_build_and_info_say_why(run, tar):
    assert "would be built: no cache of it exists yet" in run("info", tar, "--size", 8)
    built = run("build", tar, "--size", 8, "--json")
    assert built["location"] == lazyds.materialize(lazyds.Images(tar, size=8)).encoding["source"]
    assert "Reusing" in run("build", tar, "--size", 8)
    report = run("info", tar, "--size", 8, "--json")
    assert report["status"]["cached"] and report["cache"]["checksum"] == built["checksum"]
    assert report["variables"]["image"]["shape"] == [3, 3, 8, 8]
    assert "option size differs (was 8, now 9)" in run("info", tar, "--size", 9)
    assert "option mode differs" in run("info", tar, "--size", 8, "--option", "mode=L")
    assert "set.tar sha256:" in run("info", built["location"])
    assert "set.tar" in run("ls")


def test_a_declared_checksum_finds_the_cache_without_the_file(run, tmp_path):
    path = write_h5(tmp_path / "a.h5", x=[1])
    args = "build", path, "--checksum", f"md5:{hashlib.md5(path.read_bytes()).hexdigest()}", "-q"
    built = run(*args)
    path.unlink()
    assert run(*args) == built


def test_info_shows_lineage(run, tmp_path):
    cached = lazyds.materialize(lazyds.open(numbered(tmp_path / "a.h5")) * 2)
    shown = run("info", where(cached))
    assert "x = read > mul" in shown and "from HDF5 a" in shown


def test_export_and_its_check(run, tar, tmp_path, cache_dir):
    out = tmp_path / "ILSVRC8.hdf5"
    run("export", tar, "--size", 8, "-o", out)
    with h5py.File(out) as file:
        assert file["imgs"].shape == (3, 3, 8, 8) and file["labels"][...].tolist() == [0, 1, 1]
    run("info", out, "--resolution", 8, "--classes", 2)
    assert "FAILED" in run("info", out, "--resolution", 128, status=1)
    assert len(run("info", out, "--classes", 1, "--json", status=1)["problems"]) == 1
    assert not list(cache_dir.glob("stages/checksum/ILSVRC8*"))


def test_verify(run, tmp_path):
    cached = lazyds.materialize(numbered(tmp_path / "a.h5"))
    assert "is sound" in run("verify", where(cached))
    flip_byte(shard_files(cached, "x")[0], 3)
    assert "x/c.0.0: a chunk fails" in run("verify", where(cached), status=1)
    assert list(run("verify", where(cached), "--json", status=1)["problems"]) == ["x/c.0.0"]


@pytest.mark.slow
def test_moments(run, tar, tmp_path):
    torch, models = pytest.importorskip("torch"), pytest.importorskip("torchvision.models")
    torch.manual_seed(0)
    torch.save(models.inception_v3(init_weights=False).state_dict(), tmp_path / "weights.pt")
    flags = "--size", 32, "--weights", tmp_path / "weights.pt", "-o", tmp_path / "out.npz"
    assert run("moments", tar, *flags, "--json")["images"] == 3
    with np.load(tmp_path / "out.npz") as saved:
        assert saved["mu"].shape == (2048,) and saved["sigma"].shape == (2048, 2048)


def test_mistakes_get_one_line_and_no_traceback(run, tmp_path):
    path = write_h5(tmp_path / "a.h5", x=[1])
    for args, message in (
        (("info", tmp_path / "none.h5"), "does not exist"),
        (("build", path, "--keys", "y"), "'x'"),
        (("verify", tmp_path), "not a lazyds cache"),
    ):
        last = run(*args, status=1).splitlines()[-1]
        assert last.startswith("lazyds: error: ") and message in last


@pytest.mark.parametrize(
    "args",
    [
        "prune --older-than 30",
        "info a.h5 --shard-bytes 0",
        "build a.h5 --shard-bytes x",
        "build a.h5 --storage-options 3",
        "info a.h5 --classes 0",
        "export a.h5 -o b.h5 --chunk-rows -1",
    ],
)
def test_flags_with_bad_values_are_bad_usage(args):
    with pytest.raises(SystemExit, match="2"):
        main(args.split())


@pytest.mark.parametrize(
    ("kind", "option", "message"),
    [
        ("hdf5", "size=8", "HDF5 has no option 'size'"),
        ("hdf5", "keys=3", "keys must be"),
        ("hdf5", "group=3", "group must be"),
        ("records", "keys=3", "keys must be"),
        ("records", "group=3", "group must be"),
        ("images", "suffixes=3", "suffixes must be"),
        ("images", "sidecars=no", "sidecars must be"),
        ("images", "exif_orientation=off", "exif_orientation must be"),
        ("cifar", "seed=None", "seed must be"),
        ("cifar", "validation_fraction=half", "CIFAR cannot take"),
    ],
)
def test_options_that_do_not_fit_are_bad_usage(run, tar, kind, option, message):
    assert message in run("build", tar, "--kind", kind, "--option", option, status=2)


def test_options_may_be_written_as_in_python(run, tar):
    flags = "--option", "exif_orientation=False", "--option", "labelling=None", "--json"
    expected = lazyds.materialize(lazyds.Images(tar, labelling=None))
    assert run("build", tar, *flags)["location"] == str(where(expected))


def test_export_writes_chosen_variables_as_they_are(run, tar, tmp_path):
    run("export", tar, "--variables", "name, label", "-o", tmp_path / "out.h5")
    with h5py.File(tmp_path / "out.h5") as file:
        assert list(file) == ["name", "label"] and file["name"][0] == b"a/1.png"


def test_loose_images_are_found_and_never_overwritten(run, tmp_path):
    first = tmp_path / "set" / "a" / "1.png"
    first.parent.mkdir(parents=True)
    Image.new("RGB", (4, 4)).save(first)
    content = first.read_bytes()
    assert run("info", tmp_path / "set/*/*.png", "--json")["samples"] == 1
    export = "export", tmp_path / "set", "--size", 4, "-o"
    assert "is not HDF5" in run(*export, first, status=1) and first.read_bytes() == content
    for _ in range(2):
        run(*export, tmp_path / "set" / "out.h5")


@pytest.mark.parametrize(
    ("groups", "arrays", "samples"),
    [
        (["a", "b"], {"atomic_numbers": [8, 1], "positions": np.zeros((5, 2, 3))}, 10),
        (["dev", "extra", "test", "train"], {"x": np.zeros(5)}, 5),
        (["a", "b"], {"species": np.zeros(5), "x": np.zeros((5, 3))}, 5),
    ],
)
@pytest.mark.parametrize("parent", ["/", "data"])
@pytest.mark.filterwarnings("ignore:.*look like separate splits")
def test_molecules_are_records_and_splits_are_not(run, tmp_path, groups, arrays, samples, parent):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        for group, name in itertools.product(groups, arrays):
            file[f"{parent}/{group}/{name}"] = arrays[name]
    assert run("info", tmp_path / "a.h5", "--group", parent, "--json")["samples"] == samples


def test_names_cannot_steer_the_terminal(run, tmp_path):
    write_h5(tmp_path / "\x1b[2J.h5", **{"\x1b[31mred": [1]})
    shown = "".join(run(command, tmp_path / "\x1b[2J.h5") for command in ("build", "info")) + run(
        "ls"
    )
    assert "\x1b" not in shown and r"\x1b[31mred" in shown


@pytest.mark.skipif(sys.platform == "win32", reason="Windows allows no such name")
def test_no_command_prints_a_control_character(run, tmp_path, capsys):
    folder = tmp_path / "a\x1b[2Jb"
    folder.mkdir()
    source, where_to = write_h5(folder / "a.h5", x=np.arange(3)), ("--cache-dir", folder / "cache")
    shown = [run("build", source, *where_to), run("export", source, "-o", folder / "b.h5")]
    (cache,) = (folder / "cache").glob("a-*")
    shown += [run("verify", cache), run("ls", *where_to), run("prune", *where_to)]
    with pytest.raises(SystemExit):
        run("ls", folder)
    for text in (*shown, capsys.readouterr().err):
        assert "a\\x1b[2Jb" in text and "\x1b" not in text


@pytest.mark.parametrize("advice", ["dims={'data': ('x', 'sample')}", "sample_dim='file'"])
def test_an_option_may_be_written_as_messages_write_it(run, tmp_path, advice):
    np.save(tmp_path / "a.npy", np.ones((3, 1)))
    assert run("info", tmp_path / "a.npy", "--option", advice, "--json")["samples"] == 1
