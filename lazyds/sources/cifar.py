"""CIFAR-10 and CIFAR-100, from their Python archives."""

import io
import os
from collections.abc import Iterator, Mapping
from dataclasses import KW_ONLY
from typing import Any, Literal, NamedTuple

import numpy as np

from lazyds.errors import SourceError
from lazyds.fetch.locate import Checksums, File
from lazyds.fetch.workspace import Workspace
from lazyds.model.column import Array, Column, RowsView
from lazyds.model.runs import Rows
from lazyds.model.table import SAMPLE, Field, Table
from lazyds.source_protocol import Identity
from lazyds.sources.archives import tar
from lazyds.sources.options import check_choice, check_whole, freeze_options, source_class
from lazyds.sources.saved_index import SavedIndex
from lazyds.sources.unpickling import PickledArray, unpickle
from lazyds.storage.local import LocalFile
from lazyds.storage.urls import PathLike, as_location, redact

# Raise this when what the stage holds changes, so that old ones are not read.
_VERSION = 1
_SHAPE = (3, 32, 32)
_AGAIN = "Download the Python version of the archive again."


class _Edition(NamedTuple):
    """The files of one edition, and for each label variable its keys in a batch and in `meta`."""

    folder: str
    archive: str
    meta: str
    train: tuple[str, ...]
    test: tuple[str, ...]
    labels: dict[str, tuple[str, str]]


_EDITIONS = (
    _Edition(
        "cifar-10-batches-py",
        "cifar-10-python.tar.gz",
        "batches.meta",
        tuple(f"data_batch_{number}" for number in range(1, 6)),
        ("test_batch",),
        {"label": ("labels", "label_names")},
    ),
    _Edition(
        "cifar-100-python",
        "cifar-100-python.tar.gz",
        "meta",
        ("train",),
        ("test",),
        {
            "label": ("fine_labels", "fine_label_names"),
            "coarse_label": ("coarse_labels", "coarse_label_names"),
        },
    ),
)


@source_class
class CIFAR:
    """CIFAR-10 or CIFAR-100. It gives `image`, `label` and `attrs["class_to_index"]`.

    CIFAR-100 also gives `coarse_label` and `attrs["coarse_class_to_index"]`.

    Attributes:
        path: The archive, the folder that it unpacks to, or a folder that holds either.
            A URL is downloaded whole.
        split: Which images to read. CIFAR has no validation set of its own, so `"validation"`
            takes some of the training images.
        checksum: `"algorithm:hexdigest"` of the archive, or for a folder a mapping from file name.
        unpacked_checksum: The same, of the tar that the archive unpacks to.
        validation_fraction: The share of the training images that `"validation"` has and
            `"train"` lacks. Each class gives equally many. Pass the same value for both splits.
        seed: Seeds the choice of those images, which are the ones that BigGAN-PyTorch chooses.

    Examples:
        Describe a training set and a validation set that do not overlap. `lazyds.open` reads each.

        >>> import lazyds
        >>> archive = "cifar-10-python.tar.gz"
        >>> train = lazyds.CIFAR(archive, validation_fraction=0.1)
        >>> validation = lazyds.CIFAR(archive, split="validation", validation_fraction=0.1)
    """

    path: PathLike
    _: KW_ONLY
    split: Literal["train", "validation", "test"] = "train"
    checksum: Checksums = None
    unpacked_checksum: Checksums = None
    validation_fraction: float = 0.0
    seed: int = 0

    def __post_init__(self) -> None:
        freeze_options(self, path=os.fspath(self.path))
        check_choice("split", self.split, ("train", "validation", "test"))
        # With no seed, the two splits would each be drawn afresh, and overlap.
        check_whole("seed", self.seed, 0, 2**32 - 1)
        if not 0 <= self.validation_fraction < 1:
            raise SourceError(
                f"validation_fraction must be from 0 to below 1, not {self.validation_fraction!r}."
            )
        if self.split == "validation" and not self.validation_fraction:
            raise SourceError(
                "CIFAR has no validation set of its own. Give validation_fraction, such as 0.1, "
                "here and for split='train'."
            )

    def identify(self, workspace: Workspace) -> Identity:
        name, files, _ = self._locate(workspace)
        options: dict[str, Any] = {"split": self.split}
        if self._holds_out:
            options.update(validation_fraction=float(self.validation_fraction), seed=int(self.seed))
        digests = [workspace.digest(file) for file in files]
        return Identity(f"{name}-{self.split}", digests, options=options)

    def read(self, workspace: Workspace) -> Table:
        name, files, edition = self._locate(workspace)
        local, test = [workspace.fetch(file) for file in files], self.split == "test"

        def save(stage: SavedIndex) -> None:
            if edition is None:
                _save(stage, *_in_archive(local[0], test))
            else:
                _save(stage, edition, (_load(f, 0, f.stamp.size, f.label) for f in local))

        key = [_VERSION, test, [[file.path, file.stamp] for file in local]]
        stage = SavedIndex.made(workspace, "samples", name, key, save)
        columns: dict[str, Column] = {each: stage.column(each) for each in ("image", *stage.facts)}
        if self._holds_out:
            rows = self._split_rows(stage["label"])
            columns = {each: RowsView(column, rows) for each, column in columns.items()}
        found = {"image": Field((SAMPLE, "channel", "y", "x"), columns["image"])}
        attrs = {}
        for variable, classes in stage.facts.items():
            found[variable] = Field((SAMPLE,), columns[variable])
            attrs[variable.replace("label", "class_to_index")] = {
                each: number for number, each in enumerate(classes)
            }
        return Table(found, attrs=attrs)

    @property
    def _holds_out(self) -> bool:
        return self.split != "test" and self.validation_fraction > 0

    def _split_rows(self, labels: Array) -> Rows:
        classes = [np.flatnonzero(labels == number) for number in range(labels.max() + 1)]
        each = int(len(labels) * self.validation_fraction) // len(classes)
        if not 1 <= each <= min(map(len, classes)):
            raise SourceError(
                f"validation_fraction={self.validation_fraction} asks for {each} images of each "
                f"class, and the smallest has {min(map(len, classes))}. Choose another fraction."
            )
        # The legacy generator, whose draws NumPy has promised never to change.
        random = np.random.RandomState(self.seed)
        drawn = np.concatenate([at[random.choice(len(at), each, replace=False)] for at in classes])
        rows = drawn if self.split == "validation" else np.delete(np.arange(len(labels)), drawn)
        return rows.astype(np.int64)

    def _locate(self, workspace: Workspace) -> tuple[str, list[File], _Edition | None]:
        """A name, and either the archive, or `meta` and the batches with their edition."""
        path, edition = as_location(self.path), None
        if os.path.isdir(path):
            path, edition = _in_folder(path, packed_first=isinstance(self.checksum, str))
        if edition is not None:
            batches = edition.test if self.split == "test" else edition.train
            names = edition.meta, *batches
            # One mapping serves every split, so it may name files that this one does not read.
            declared = self.checksum
            if isinstance(declared, Mapping):
                declared = {name: declared[name] for name in names if name in declared}
            files = workspace.find([os.path.join(path, name) for name in names], declared)
            return os.path.basename(path), files, edition
        files = workspace.find(path, self.checksum, self.unpacked_checksum)
        if len(files) > 1:
            raise SourceError(f"{redact(path)} matches {len(files)} files. Name one archive.")
        return files[0].stem, files, None


def _in_folder(path: str, *, packed_first: bool) -> tuple[str, _Edition | None]:
    """The unpacked folder with its edition, or else the archive, at or directly in `path`."""
    found: list[tuple[str, _Edition | None]] = []
    for edition in _EDITIONS:
        places: list[tuple[str, _Edition | None]] = [
            (folder, edition)
            for folder in (path, os.path.join(path, edition.folder))
            if os.path.isfile(os.path.join(folder, edition.meta))
        ]
        if os.path.isfile(archive := os.path.join(path, edition.archive)):
            places.insert(0 if packed_first else len(places), (archive, None))
        found += places[:1]
    if len(found) > 1:
        raise SourceError(
            f"{path} holds both CIFAR-10 and CIFAR-100. Name one: {found[0][0]} or {found[1][0]}."
        )
    if not found:
        expected = [name for edition in _EDITIONS for name in (edition.folder, edition.archive)]
        raise SourceError(
            f"{path} holds none of {', '.join(expected)}, nor the files of one. Check the path, "
            "and that you have the Python version."
        )
    return found[0]


def _in_archive(file: LocalFile, test: bool) -> tuple[_Edition, Iterator[tuple[Any, str]]]:
    with file.open() as handle:
        spans = {
            tar.member_text(name).rpartition("/")[2]: (offset, size)
            for name, offset, size in tar.members(handle, 0, file.stamp.size, file.label)
            if offset != tar.NO_DATA
        }
    for edition in _EDITIONS:
        names = edition.meta, *(edition.test if test else edition.train)
        if edition.meta in spans:
            if missing := [name for name in names if name not in spans]:
                raise SourceError(f"{file.label} lacks {', '.join(missing)}. {_AGAIN}")
            return edition, (_load(file, *spans[n], f"{n} in {file.label}") for n in names)
    raise SourceError(
        f"{file.label} is not CIFAR-10 or CIFAR-100 for Python: it has neither batches.meta nor "
        "meta. Download that version, or open a tar of image files with lazyds.Images."
    )


def _load(file: LocalFile, offset: int, size: int, where: str) -> tuple[Any, str]:
    """What one pickle holds, and `where`, which names it in messages."""
    data = bytearray(size)
    file.read_into([(offset, memoryview(data))])
    return unpickle(io.BytesIO(data), where), where


def _save(stage: SavedIndex, edition: _Edition, pickles: Iterator[tuple[Any, str]]) -> None:
    """Turn `meta` and the batches after it into arrays that can be mapped."""
    meta, where = next(pickles)
    classes = {
        variable: [_text(name) for name in _entry(meta, key, where)]
        for variable, (_, key) in edition.labels.items()
    }
    arrays: dict[str, list[Array]] = {"image": [], **{variable: [] for variable in classes}}
    for batch, where in pickles:
        data = np.asarray(_entry(batch, "data", where))
        if data.dtype != np.uint8 or data.shape[1:] != (np.prod(_SHAPE),):
            raise SourceError(
                f"{where} holds {data.dtype} data of shape {data.shape}, but CIFAR has rows of "
                f"3072 bytes. {_AGAIN}"
            )
        arrays["image"].append(data.reshape(-1, *_SHAPE))
        for variable, (key, _) in edition.labels.items():
            numbers, known = list(_entry(batch, key, where)), range(len(classes[variable]))
            if len(numbers) != len(data) or not all(number in known for number in numbers):
                raise SourceError(
                    f"The {key} in {where} are not one class below {len(known)} for each of its "
                    f"{len(data)} images. {_AGAIN}"
                )
            arrays[variable].append(np.array(numbers, np.int64))
    stage.save(classes, **{name: np.concatenate(parts) for name, parts in arrays.items()})


def _entry(pickled: Any, key: str, where: str) -> list[Any] | Array:
    # Keys are bytes in a copy that was loaded and saved again by Python 3.
    value = pickled.get(key, pickled.get(key.encode())) if isinstance(pickled, dict) else None
    if isinstance(value, PickledArray):
        return value.values(where)
    if not isinstance(value, list):
        raise SourceError(f"{where} is not a CIFAR file: it has no list {key!r}. {_AGAIN}")
    return value


def _text(name: object) -> str:
    return name.decode("latin-1") if isinstance(name, bytes) else str(name)
