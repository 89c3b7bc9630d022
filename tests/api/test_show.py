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


def fields(dims, shape, name="v", **coords):
    values = np.arange(np.prod(shape), dtype="f4").reshape(shape) - 5
    return xr.Dataset({name: (("sample", *dims), values)}, coords)


def drawn(figure):
    return [image.get_array() for image in figure.axes[0].images]


def colour_bars(figure):
    return [(bar.get_xlabel(), *bar.get_xlim()) for bar in figure.axes[0].child_axes]


def test_float_fields_share_one_scale():
    ds = fields("yx", (4, 2, 5))
    ds.v.attrs["units"] = "$\\bad{$"
    figure = show(ds, [2, 0])
    assert np.array_equal(drawn(figure), ds.v[[2, 0]]) and texts(figure)[1::2] == ["#2", "#0"]
    assert [image.get_clim() for image in figure.axes[0].images] == [(-5, 24)] * 2
    assert colour_bars(figure) == [("v ($\\bad{$)", -5, 24)]
    assert rendered(figure).min() == 0


@pytest.mark.parametrize("missing", [np.nan, np.inf, -9999.9])
def test_what_is_missing_is_grey_and_outside_the_scale(missing):
    ds = fields("yx", (2, 2, 2))
    ds.v[0], ds.v.attrs["_FillValue"] = missing, -9999.9
    figure = show(ds)
    assert colour_bars(figure) == [("v", -1, 2)]
    assert rendered(figure)[80, 80].tolist() == [204] * 3
    assert rendered(show(ds, [0]))[80, 80].tolist() == [204] * 3


@pytest.mark.parametrize("last", [False, True])
def test_each_channel_has_a_scale_and_each_step_a_panel(last):
    ds = fields(("step", "channel", *"yx"), (2, 2, 3, 4, 5), step=[-1, 0], channel=list("uvw"))
    figure = show(ds.transpose(..., "channel") if last else ds, [1])
    assert np.array_equal(drawn(figure), ds.v[1].values.swapaxes(0, 1).reshape(6, 4, 5))
    assert texts(figure)[1::2] == [f"#1 {c} step {s}" for c in "uvw" for s in (-1, 0)]
    planes = zip("uvw", ds.v[1].values.swapaxes(0, 1), strict=True)
    assert colour_bars(figure) == [(f"v {c}", each.min(), each.max()) for c, each in planes]


@pytest.mark.parametrize("dtype", ["f2", "u1", "i2"])
def test_three_steps_are_not_taken_for_colours(dtype):
    ds = abs(fields(("v_step", *"yx"), (2, 3, 4, 5))).astype(dtype)
    figure = show(ds.assign(label=(("sample", "v_step"), np.zeros((2, 3), int))))
    assert np.array_equal(drawn(figure), ds.v.values.reshape(6, 4, 5))
    assert len(colour_bars(figure)) == 1


@pytest.mark.parametrize("size", [None, 4], ids=["files", "pixels"])
def test_each_frame_of_a_window_is_drawn(tmp_path, size):
    (tmp_path / "clip").mkdir()
    for number, colour in enumerate(colours(4).tolist()):
        Image.new("RGB", (4 + 9 * number, 4), tuple(colour)).save(tmp_path / f"clip/{number}.png")
    ds = lazyds.windows(lazyds.open(lazyds.Images(tmp_path, size=size)), {"sample": [-1, 1]})
    figure = show(ds, [1, 0])
    corners = np.array([each[0, 0] for each in drawn(figure)]) * (255 if size else 1)
    assert np.allclose(corners, colours(4)[[1, 3, 0, 2]])
    assert texts(figure)[1::2] == ["#1 step -1", "#1 step 1", "#0 step -1", "#0 step 1"]
    for cut in () if size else (0, [1]):
        with pytest.raises(lazyds.DatasetError, match="frames in 'image' were dropped or cut"):
            show(ds.isel(step=cut))


def test_bands_that_are_no_colours_get_a_panel_each():
    ds = abs(fields(("channel", *"yx"), (1, 2, 4, 5))).astype("u1")
    assert np.array_equal(drawn(show(ds)), ds.v[0])


def test_float_pictures_are_in_colour():
    ds = dataset(4)
    pixels = ds.image.values.transpose(0, 2, 3, 1).astype(float)
    assert np.allclose(drawn(show(ds.assign(image=ds.image / 255))), pixels / 255)
    figure = show(ds.assign(image=(ds.image - 128.0) / 50))
    assert np.allclose(drawn(figure), (pixels - pixels.min()) / np.ptp(pixels))
    assert texts(figure)[:2] == ["cat", "#0"] and not colour_bars(figure)
    assert np.allclose(drawn(show(ds.expand_dims(step=2, axis=1)))[::2], pixels / 255)


def test_images_come_before_fields_and_several_fields_need_a_key():
    ds = fields("yx", (2, 8, 8))
    both = ds.assign(pixels=dataset(2).image)
    assert drawn(show(both))[0].ndim == 3 and drawn(show(both, key="v"))[0].ndim == 2
    with pytest.raises(lazyds.DatasetError, match=r"Name one of \['v', 'w'\] with key="):
        show(ds.assign(w=ds.v, words=ds.v.astype(str)))
    with pytest.raises(lazyds.DatasetError, match="'v' holds no images"):
        show(ds.astype(str), key="v")


def test_large_fields_are_thinned_and_too_many_panels_refused():
    figure = show(fields("yx", (1, 4, 3000)))
    assert drawn(figure)[0].shape == (1, 750) and colour_bars(figure) == [("v", -5, 11994)]
    with pytest.raises(lazyds.DatasetError, match="Each sample has 300 steps and channels"):
        show(fields(("step", *"yx"), (2, 300, 2, 2)))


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
