"""`Images`, the source."""

import uuid
from collections.abc import Sequence
from dataclasses import KW_ONLY, asdict
from functools import partial
from typing import Any, Literal

from lazyds.digests import digest_json
from lazyds.errors import SourceError
from lazyds.fetch.locate import Checksums, Paths, freeze_paths
from lazyds.fetch.workspace import Workspace
from lazyds.fingerprint.released_names import released_fields
from lazyds.imaging.decode import CHANNELS, MAX_PIXELS, ImageDecoder
from lazyds.model.column import SliceView
from lazyds.model.table import SAMPLE, Field, Ragged, Table
from lazyds.progress import printable
from lazyds.source_protocol import Division, Identity, Review
from lazyds.sources.archives.division import parts_of, require_archives
from lazyds.sources.archives.inputs import Archives, Folder, locate
from lazyds.sources.archives.listing import SUFFIXES, MemberFilter
from lazyds.sources.archives.members import MemberIndex
from lazyds.sources.archives.report import Report, skipped_doubts
from lazyds.sources.images.class_doubts import doubts_about_classes
from lazyds.sources.images.classes import ClassMap, fetch_beside, load_class_map
from lazyds.sources.images.columns import (
    ByteCountColumn,
    ImageFileColumn,
    NameColumn,
    PixelColumn,
    SidecarColumn,
)
from lazyds.sources.images.index import open_index
from lazyds.sources.images.labels import Labels
from lazyds.sources.images.misread_tiffs import holds_misread_tiffs
from lazyds.sources.images.passed_over import passed_over_doubts
from lazyds.sources.images.review import findings_of, name_doubts
from lazyds.sources.images.samples import save_samples
from lazyds.sources.images.survey import DecodeOptions
from lazyds.sources.options import (
    check_choice,
    check_whole,
    freeze_options,
    frozen_names,
    source_class,
)
from lazyds.sources.saved_index import SavedIndex
from lazyds.storage.checksums import SHA256, hash_file
from lazyds.storage.local import LocalFile
from lazyds.storage.urls import redact

_BYTES = "image_byte"
_CHOICES = {
    "on_error": ("raise", "skip"),
    "mode": tuple(CHANNELS),
    "labelling": ("timm", "torchvision", "path", None),
    # Checked, since the text "False" would count as true.
    "exif_orientation": (False, True),
    "sidecars": (False, True),
}
_MOST = {"size": int(MAX_PIXELS**0.5), "max_side": 65_500, "quality": 100}


@source_class
class Images:
    """Images in a folder, in tars or zips, in a tar of tars, or in WebDataset shards.

    It gives the variables `image` and `name`. If the images have classes, it also gives `label`
    and `attrs["class_to_index"]`.

    Attributes:
        path: A path, a URL, a glob or a list of them.
            A URL is downloaded whole, unless it is opened with `download=False`.
        size: Crop each image to its centre square, and resize that to this side. Without it,
            `image` holds each file's bytes, as a ragged variable.
        class_map: The number of each class: a mapping, a list of names, or a text, JSON or pickle
            file. Images of other classes are left out and reported.
        labels: The class of each image: a mapping from its name, a list in sample order, or a
            text, CSV or JSON file.
        checksum: `"algorithm:hexdigest"` of the archive, or a mapping from file name to that.
        unpacked_checksum: The same for the content of a compressed archive.
        on_error: `"skip"` leaves out images that do not decode or have no label, and lists them
            in `attrs["skipped"]`. The first opening then checks every image.
        mode: The Pillow mode that images are converted to. `"L"` is grey.
        exif_orientation: Turn photographs upright as their EXIF data says.
        labelling: How folders become classes. `"timm"` takes the folder that an image is directly
            in, and `"torchvision"` the top folder. Each also orders the images as that library
            does. `"path"` takes the folder's whole path, and `None` makes no classes.
        suffixes: The endings of the files that are images. By default, all the usual ones.
        sidecars: Read the `.cls`, `.txt` and `.json` files that are named after images.
        max_side: Shrink each image whose longer side is above this, and encode it again. That is
            done once, at the first opening. It cannot be combined with `size`.
        quality: The JPEG quality of shrunk images.

    Examples:
        >>> import lazyds, os, PIL.Image
        >>> for colour in ("red", "blue"):
        ...     os.makedirs(f"colours/{colour}", exist_ok=True)
        ...     PIL.Image.new("RGB", (64, 48), colour).save(f"colours/{colour}/1.jpg")
        >>> ds = lazyds.open(lazyds.Images("colours", size=32))
        >>> ds.image.shape, ds.attrs["class_to_index"]
        ((2, 3, 32, 32), {'blue': 0, 'red': 1})
    """

    path: Paths
    _: KW_ONLY
    size: int | None = None
    class_map: ClassMap | None = None
    labels: Labels | None = None
    checksum: Checksums = None
    unpacked_checksum: Checksums = None
    on_error: Literal["raise", "skip"] = "raise"
    mode: Literal["RGB", "L", "RGBA"] = "RGB"
    exif_orientation: bool = False
    labelling: Literal["timm", "torchvision", "path"] | None = "timm"
    suffixes: Sequence[str] | None = None
    sidecars: bool = True
    max_side: int | None = None
    quality: int = 90

    def __post_init__(self) -> None:
        for name, choices in _CHOICES.items():
            check_choice(name, getattr(self, name), choices)
        for name, most in _MOST.items():
            if getattr(self, name) is not None or name == "quality":
                check_whole(name, getattr(self, name), 1, most)
        if self.size and self.max_side:
            raise SourceError("size stores pixels and max_side stores files. Give only one.")
        if given := frozen_names("suffixes", self.suffixes):
            endings = {each.lower() if "." in each else f".{each.lower()}" for each in given}
            object.__setattr__(self, "suffixes", tuple(sorted(endings)))
        freeze_options(self, path=freeze_paths(self.path))

    def identify(self, workspace: Workspace) -> Identity:
        inputs = self._locate(workspace)
        labels = self._labels(workspace, inputs)
        if isinstance(labels, LocalFile):
            file = labels
            digest = workspace.remember(
                "digest", "labels", file.stamp, lambda: hash_file(file, SHA256)
            )
        else:
            digest = digest_json(labels)
        # Only torchvision makes a class of a folder without images.
        named = isinstance(inputs, Archives) or self.labelling == "torchvision"
        options = {
            **released_fields(self._decoding),
            "size": self.size,
            "class_map": digest_json(self._class_map(workspace, inputs, Report())),
            "labels": digest,
            "labelling": self.labelling,
            "suffixes": self.suffixes and list(self.suffixes),
            "sidecars": self.sidecars,
            "names": digest_json(list(inputs.names) if named else []),
        }
        digests = inputs.digests(workspace)
        if repr(self) not in workspace.findings:
            workspace.findings[repr(self)] = findings_of(workspace, inputs)
        return Identity(inputs.name, digests, options=options)

    def read(self, workspace: Workspace) -> Table:
        return self._table(*self._open(workspace))

    def _divide(self, workspace: Workspace) -> Division:
        inputs = require_archives(self._locate(workspace))
        index, samples, attrs = self._open(workspace)
        texts = [kind for kind in index.facts["sidecars"] if kind != "cls"]
        members = [samples[name] for name in ("members", *texts)]
        parts, owners = parts_of(workspace, inputs, index, members, None)
        joint = ("class_map", "labels", "labelling", "names")
        return Division(self._table(index, samples, attrs), ["image", *texts], parts, owners, joint)

    def _open(self, workspace: Workspace) -> tuple[MemberIndex, SavedIndex, dict[str, Any]]:
        inputs = self._locate(workspace)
        report, decoding = inputs.report, self._decoding
        class_map = self._class_map(workspace, inputs, report)
        labels = self._labels(workspace, inputs)
        index = open_index(workspace, inputs, self.labelling)
        workspace.findings[repr(self)] = findings_of(workspace, inputs, index)
        key = [
            index.facts["key"],
            class_map,
            [labels.label, labels.stamp] if isinstance(labels, LocalFile) else digest_json(labels),
            asdict(decoding) if decoding.surveyed else None,
        ]
        if workspace.per_file and self.max_side:
            # The shrunk images are then in other stages, which a saved one could outlive.
            key.append(uuid.uuid4().hex)
        save = partial(save_samples, workspace, index, labels, class_map, decoding)
        samples = SavedIndex.made(workspace, "samples", inputs.name, key, save)
        for stage in (index, samples):
            report.add(Report(**stage.facts["report"]))
        attrs = report.tell(inputs.label)
        if samples.facts["class_to_index"] is not None:
            attrs["class_to_index"] = dict(samples.facts["class_to_index"])
        return index, samples, attrs

    def _review(self, table: Table, workspace: Workspace) -> Review:
        of_table = skipped_doubts(table.attrs)
        of_table += doubts_about_classes(table, self.labels, self.class_map)
        if (findings := workspace.findings.get(repr(self))) is None:
            return Review(of_table)
        path = repr(redact(self.path)) if isinstance(self.path, str) else "paths"
        labelled = self.labels is not None
        is_told = labelled or self.class_map is not None or self.labelling == "path"
        doubts = name_doubts(
            workspace,
            table,
            findings,
            path,
            doubt_masks=self.suffixes is None,
            doubt_classes=not is_told and "cls" not in table.fields,
        )
        unread = passed_over_doubts(findings.passed_over, path, findings.label, labelled=labelled)
        told = [printable(f"{findings.label}: {each}") for each in (*doubts, *unread)]
        # Files that are kept as they were are refused when they are decoded.
        is_decoded_cache = "lazyds" in table.attrs and bool(self.size or self.max_side)
        index = partial(self._index_at_hand, workspace)
        is_outdated = is_decoded_cache and holds_misread_tiffs(workspace, table, index)
        return Review(told + of_table, is_outdated)

    def _index_at_hand(self, workspace: Workspace) -> MemberIndex | None:
        """The index, unless it would take a download or unpacking."""
        inputs = self._locate(workspace)
        if isinstance(inputs, Archives) and not all(map(workspace.at_hand, inputs.files)):
            return None
        return open_index(workspace, inputs, self.labelling)

    def _table(self, index: MemberIndex, samples: SavedIndex, attrs: dict[str, Any]) -> Table:
        ragged = {}
        if self.size is None:
            marks = ImageDecoder(self.mode, self.exif_orientation).attrs()
            image = Field((_BYTES,), ImageFileColumn(index, samples, self._decoding), marks)
            sizes = ByteCountColumn(index, samples)
            ragged[_BYTES] = Ragged(SliceView(samples.column("edges"), 0, len(sizes)), sizes)
        else:
            pixels = PixelColumn(index, samples, self.size, self._decoding)
            image = Field((SAMPLE, "channel", "y", "x"), pixels)
        found = {"image": image}
        if "label" in samples.facts["arrays"]:
            found["label"] = Field((SAMPLE,), samples.column("label"))
        found["name"] = Field((SAMPLE,), NameColumn(index, samples))
        for kind in index.facts["sidecars"]:
            numbered = kind == "cls" and samples.facts["numbered_cls"]
            column = samples.column(kind) if numbered else SidecarColumn(index, samples, kind)
            found[kind] = Field((SAMPLE,), column)
        return Table(found, ragged, attrs)

    @property
    def _decoding(self) -> DecodeOptions:
        skip = self.on_error == "skip"
        quality = self.quality if self.max_side else 0
        return DecodeOptions(self.mode, bool(self.exif_orientation), skip, self.max_side, quality)

    def _locate(self, workspace: Workspace) -> Archives | Folder:
        wanted = MemberFilter(tuple(self.suffixes or SUFFIXES), bool(self.sidecars))
        checksums = self.checksum, self.unpacked_checksum
        inputs = locate(workspace, self.path, checksums, wanted)
        workspace.witness(inputs.state())
        return inputs

    def _class_map(
        self, workspace: Workspace, inputs: Archives | Folder, report: Report
    ) -> dict[str, int] | None:
        if self.class_map is None:
            return None
        return load_class_map(self.class_map, workspace, inputs.label, report)

    def _labels(self, workspace: Workspace, inputs: Archives | Folder) -> Labels | LocalFile | None:
        if isinstance(self.labels, str):
            return fetch_beside(workspace, self.labels, inputs.label)
        return self.labels
