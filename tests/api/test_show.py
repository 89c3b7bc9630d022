import gc
import io
import sys
import weakref

import numpy as np
import pytest
import xarray as xr
from PIL import Image

import lazyds
from lazyds.api.show import show
from lazyds.convert.dataset import to_dataset
from lazyds.model.arrays import MemoryColumn
from lazyds.model.table import Field, Table

pytest.importorskip("matplotlib")
CHW = ("sample", "channel", "y", "x")


def colours(count):
    return np.random.default_rng(0).integers(0, 256, (count, 3), np.uint8)


def dataset(count=30, names=("cat", "dog", "owl")):
    images = np.broadcast_to(colours(count)[:, :, None, None], (count, 3, 8, 8))
    variables = {"image": (CHW, images), "label": ("sample", np.arange(count) % len(names))}
    return xr.Dataset(variables, attrs={"class_to_index": {n: i for i, n in enumerate(names)}})


def rendered(figure):
    figure.savefig(png := io.BytesIO(), format="png")
    return np.asarray(Image.open(png).convert("RGB"))


def texts(figure):
    return [text.get_text() for text in figure.axes[0].texts]


def bars(axes):
    names = [label.get_text() for label in axes.get_yticklabels()]
    return list(zip(names, [bar.get_width() for bar in axes.patches], strict=True))


def test_chosen_samples_are_drawn_in_order_above_their_classes():
    figure = show(dataset(), [7, -1, 3, 7], columns=2)
    assert texts(figure) == ["dog", "#7", "owl", "#29", "cat", "#3", "dog", "#7"]
    pixels = rendered(figure)
    height, width, _ = pixels.shape
    middles = pixels[height // 5 :: height // 2, width // 4 :: width // 2]
    assert np.array_equal(middles.reshape(4, 3), colours(30)[[7, 29, 3, 7]])


def test_random_samples_follow_the_seed_and_never_repeat():
    first, again, other = (texts(show(dataset(), n=9, seed=seed))[1::2] for seed in (1, 1, 2))
    assert first == again != other and len(set(first)) == 9
    assert len(show(dataset(4)).axes[0].images) == 4


def test_only_the_samples_shown_are_read():
    read = []

    class Counted(MemoryColumn):
        provenance = "counted"

        def take(self, rows):
            read.extend(rows.tolist())
            return super().take(rows)

    images = Counted(np.broadcast_to(np.uint8(0), (1_000_000, 3, 8, 8)))
    figure = show(to_dataset(Table({"image": Field(CHW, images)})), n=5)
    assert [f"#{row}" for row in read] == texts(figure)[1::2]


def test_encoded_files_keep_their_shape_and_show_their_names(tmp_path):
    (tmp_path / "owl").mkdir()
    Image.new("RGB", (800, 200), "red").save(tmp_path / "owl" / "a.png")
    Image.new("L", (10, 20), 90).save(tmp_path / "owl" / "b.png")
    (tmp_path / "owl" / "c.png").write_bytes(b"damaged")
    ds = lazyds.open(lazyds.Images(tmp_path))
    figure = show(ds, slice(2))
    assert texts(figure) == ["owl", "#0 a.png", "owl", "#1 b.png"]
    wide, tall = (image.get_array() for image in figure.axes[0].images)
    assert wide.shape == (96, 384, 3) and (wide == (255, 0, 0)).all()
    assert tall.shape == (20, 10, 3) and (tall == 90).all()
    with pytest.raises(lazyds.SourceError, match=r"c\.png"):
        show(ds)


@pytest.mark.parametrize("dims", [("sample", "y", "x"), ("sample", "y", "x", "channel")])
def test_other_layouts_and_plain_labels(dims):
    images = np.arange(2 * 5 * 6 * 3, dtype=np.uint8).reshape(2, 5, 6, 3)
    stored = images if len(dims) == 4 else images[..., 0]
    figure = show(xr.Dataset({"imgs": (dims, stored), "labels": (("sample", "one"), [[4], [9]])}))
    assert texts(figure) == ["4", "#0", "9", "#1"]
    assert np.array_equal(figure.axes[0].images[1].get_array()[..., 0], images[1, ..., 0])


@pytest.mark.parametrize("counts", [False, True])
def test_names_are_text(counts):
    figure = show(dataset(3, ["$\\bad{$", "<b>a_b</b>", "a\n\x1b[31m"]), counts=counts)
    shown = [name for name, _ in bars(figure.axes[0])] if counts else texts(figure)[::2]
    assert shown == ["$\\bad{$", "<b>a_b</b>", "a\\n\\x1b[31m"]
    # As mathematics, the first name would fail to draw.
    assert rendered(figure).min() == 0


def test_class_counts_need_no_images_and_include_empty_classes():
    ds = dataset(31)[["label"]]
    assert bars(show(ds, counts=True).axes[0]) == [("cat", 11), ("dog", 10), ("owl", 10)]
    some = show(ds, ds.label != 1, counts=True)
    assert bars(some.axes[0]) == [("cat", 11), ("dog", 0), ("owl", 10)]
    ds = ds.assign(coarse_label=ds.label // 2, age=ds.label // 2)
    ds.attrs["coarse_class_to_index"] = {"mammal": 0, "bird": 1}
    coarse, age = (show(ds, counts=True, label=name) for name in ("coarse_label", "age"))
    assert bars(coarse.axes[0]) == [("mammal", 21), ("bird", 10)]
    assert bars(age.axes[0]) == [("0", 21), ("1", 10)]


def test_a_thousand_classes_are_ranked_and_the_extremes_named():
    ds = xr.Dataset({"label": ("sample", np.repeat(np.arange(1000), np.arange(1000) + 1))})
    curve, largest, smallest = show(ds, counts=True).axes
    assert curve.get_title() == "500,500 samples in 1,000 classes: 1 to 1,000 each, median 500.5"
    assert curve.patches[0].get_data().values.tolist() == list(range(1000, 0, -1))
    assert bars(largest) == [(str(n), n + 1) for n in range(999, 989, -1)]
    assert bars(smallest) == [(str(n), n + 1) for n in range(9, -1, -1)]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda ds: show(ds, slice(None)), "at most 256"),
        (lambda ds: show(ds, []), "no samples"),
        (lambda ds: show(ds, [300]), "no sample 300"),
        (lambda ds: show(ds, n=0), "positive"),
        (lambda ds: show(ds[["label"]]), "holds the images"),
        (lambda ds: show(ds[["image"]], counts=True), "no variable 'label'"),
        (lambda ds: show(ds, label="image"), r"Name one of \['label'\]"),
        (lambda ds: show(ds.assign(label=ds.label / 3), counts=True), "fractions"),
    ],
)
def test_mistakes_are_explained(call, message):
    with pytest.raises(ValueError, match=message):
        call(dataset(300))


def test_nothing_keeps_a_figure_alive():
    figure = weakref.ref(show(dataset(2)))
    gc.collect()
    assert figure() is None


def test_it_needs_matplotlib_and_says_so(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib.axes", None)
    monkeypatch.delitem(sys.modules, "lazyds.imaging.figures", raising=False)
    monkeypatch.delitem(vars(lazyds.imaging), "figures", raising=False)
    with pytest.raises(ImportError, match="install lazyds's 'plot' extra"):
        show(dataset())


@pytest.mark.slow
def test_a_notebook_displays_each_figure_once_and_loads_no_torch():
    nbclient, nbformat = pytest.importorskip("nbclient"), pytest.importorskip("nbformat")
    setup = """import sys, numpy, xarray, lazyds
ds = xarray.Dataset({"image": (("sample", "y", "x"), numpy.zeros((2, 4, 4), "uint8"))})"""
    cells = {
        setup: 0,
        "lazyds.show(ds)": 1,
        "for row in range(2): figure = lazyds.show(ds, [row])": 2,
        "figure": 1,
        "import matplotlib.pyplot as plt; plt.plot([1]);": 1,
        "lazyds.show(ds, n=1)": 1,
        "assert not plt.get_fignums() and 'torch' not in sys.modules": 0,
    }
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, cells)))
    notebook.cells[4].source = "%matplotlib inline\n" + notebook.cells[4].source
    nbclient.execute(notebook)
    for cell, pictures in zip(notebook.cells, cells.values(), strict=True):
        shown = [output.data for output in cell.outputs if "data" in output]
        assert ["image/png" in data for data in shown] == [True] * pictures, cell.source
