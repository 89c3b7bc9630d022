"""`Samples`, the source."""

from collections.abc import Mapping
from dataclasses import KW_ONLY, asdict
from functools import partial
from typing import Literal

from lazyds.digests import digest_json
from lazyds.errors import SourceError
from lazyds.fetch.locate import Checksums, Paths, freeze_paths
from lazyds.fetch.workspace import Workspace
from lazyds.imaging.decode import MAX_PIXELS
from lazyds.imaging.fields import layout_of
from lazyds.imaging.mask_fields import marked_pixel_dims
from lazyds.model.table import SAMPLE, Table
from lazyds.source_protocol import Division, Identity, Review
from lazyds.sources.archives.division import parts_of, require_archives
from lazyds.sources.archives.inputs import Archives, Folder, locate
from lazyds.sources.archives.listing import MemberFilter
from lazyds.sources.archives.members import MemberIndex
from lazyds.sources.archives.report import Report, skipped_doubts
from lazyds.sources.options import check_choice, check_whole, freeze_options, source_class
from lazyds.sources.samples.index import open_members
from lazyds.sources.samples.kinds import FIELD_KINDS, FieldKind, mask_doubt, unmoved_doubt
from lazyds.sources.samples.layout import LayoutOptions, save_layout
from lazyds.sources.samples.patterns import FieldPatterns
from lazyds.sources.samples.table import table_from_layout
from lazyds.sources.saved_index import SavedIndex


@source_class
class Samples:
    """Samples of several files each, in tars, WebDataset shards, zips or a folder.

    It gives a variable for each field, and `name`: the parts that the `*`s stand for.

    Attributes:
        path: A path, a URL, a glob or a list of them.
            A URL is downloaded whole, unless it is opened with `download=False`.
        fields: Each variable's pattern, such as `"masks/*.png"`. Files whose `*` parts are equal
            make one sample. A `*` may span folders.
        kinds: What some fields hold: `"image"`, `"mask"`, `"array"`, `"int"`, `"text"` or
            `"bytes"`. For the other fields, the files' suffix decides.
        size: Crop images and masks to their centre square, and resize that to this side. Without
            it, they hold each file's bytes, which the adapters decode.
        exif_orientation: Whether to turn photographs upright as their EXIF data says. By default
            they stay as stored. If a photograph asks to be turned, and its mask would fit it when
            turned, you get an error that asks you to choose.
        on_missing: `"skip"` leaves out samples that lack a field, and lists them in
            `attrs["skipped"]`.
        on_error: `"skip"` leaves out and lists samples with a file that does not decode, or with
            a mask that is not the size of its image. The first opening then checks every file.
        checksum: `"algorithm:hexdigest"` of the archive, or a mapping from file name to that.

    Examples:
        >>> import lazyds, os, PIL.Image
        >>> os.makedirs("streets", exist_ok=True)
        >>> PIL.Image.new("RGB", (64, 48)).save("streets/1.jpg")
        >>> PIL.Image.new("L", (64, 48), 7).save("streets/1.seg.png")
        >>> fields = {"image": "*.jpg", "mask": "*.seg.png"}
        >>> ds = lazyds.open(lazyds.Samples("streets", fields, kinds={"mask": "mask"}, size=32))
        >>> ds.image.shape, ds.mask.shape, int(ds.mask.max())
        ((1, 3, 32, 32), (1, 32, 32), 7)
    """

    path: Paths
    fields: Mapping[str, str]
    _: KW_ONLY
    kinds: Mapping[str, FieldKind] | None = None
    size: int | None = None
    exif_orientation: bool | None = None
    on_missing: Literal["raise", "skip"] = "raise"
    on_error: Literal["raise", "skip"] = "raise"
    checksum: Checksums = None

    def __post_init__(self) -> None:
        _check_fields(self.fields)
        FieldPatterns(self.fields)
        kinds = {} if self.kinds is None else self.kinds
        if not isinstance(kinds, Mapping) or not kinds.keys() <= self.fields.keys():
            raise SourceError(
                f"kinds must map some of the fields, {list(self.fields)}, to their kinds, as "
                f"{{'mask': 'mask'}} does. It is {self.kinds!r}."
            )
        for name, kind in kinds.items():
            check_choice(f"The kind of {name!r}", kind, FIELD_KINDS)
        for name in ("on_missing", "on_error"):
            check_choice(name, getattr(self, name), ("raise", "skip"))
        check_choice("exif_orientation", self.exif_orientation, (None, False, True))
        if self.size is not None:
            check_whole("size", self.size, 1, int(MAX_PIXELS**0.5))
        freeze_options(self, path=freeze_paths(self.path))

    def identify(self, workspace: Workspace) -> Identity:
        inputs = self._locate(workspace)
        options = {
            "fields": [list(each) for each in self.fields.items()],
            "kinds": dict(self.kinds or {}),
            "size": self.size,
            "exif_orientation": self.exif_orientation,
            "on_missing": self.on_missing,
            "on_error": self.on_error,
            # A pattern may name an archive. A folder's names are in its digest.
            "names": digest_json(list(inputs.names) if isinstance(inputs, Archives) else []),
        }
        return Identity(inputs.name, inputs.digests(workspace), options=options)

    def read(self, workspace: Workspace) -> Table:
        return self._open(workspace)[0]

    def _divide(self, workspace: Workspace) -> Division:
        inputs = require_archives(self._locate(workspace))
        table, index, samples = self._open(workspace)
        members = [samples[f"members_{number}"] for number in range(len(self.fields))]
        parts, owners = parts_of(workspace, inputs, index, members, samples.facts["fields"])
        return Division(table, list(self.fields), parts, owners, ("names",))

    def _open(self, workspace: Workspace) -> tuple[Table, MemberIndex, SavedIndex]:
        inputs = self._locate(workspace)
        index = open_members(workspace, inputs)
        options = LayoutOptions(
            self.fields,
            self.kinds or {},
            is_sized=self.size is not None,
            skip_missing=self.on_missing == "skip",
            skip_errors=self.on_error == "skip",
            exif_orientation=self.exif_orientation,
        )
        key = [index.facts["key"], list(self.fields), asdict(options)]
        save = partial(save_layout, workspace, index, options)
        samples = SavedIndex.made(workspace, "samples", inputs.name, key, save)
        for stage in (index, samples):
            inputs.report.add(Report(**stage.facts["report"]))
        return (
            table_from_layout(index, samples, self.size, inputs.report.tell(inputs.label)),
            index,
            samples,
        )

    def _review(self, table: Table, workspace: Workspace) -> Review:
        untold = [name for name in self.fields if name not in (self.kinds or {})]
        images = [
            name
            for name in untold
            if (field := table.fields[name]).dims[1:2] == ("channel",)
            or layout_of(field) == "encoded"
        ]
        doubts = [*skipped_doubts(table.attrs), *filter(None, map(mask_doubt, images))]
        for name in self.fields:
            dims = marked_pixel_dims(table.fields[name])
            if self.size and any(table.sizes[dim] != self.size for dim in dims):
                doubts.append(unmoved_doubt(name, self.size))
        return Review(doubts)

    def _locate(self, workspace: Workspace) -> Archives | Folder:
        wanted = MemberFilter(FieldPatterns(self.fields).suffixes(), sidecars=False)
        inputs = locate(workspace, self.path, (self.checksum, None), wanted)
        workspace.witness(inputs.state())
        return inputs


def _check_fields(fields: object) -> None:
    if not isinstance(fields, Mapping) or not fields:
        raise SourceError(
            "fields must map each variable's name to a pattern, as {'image': '*.jpg', 'mask': "
            f"'*.png'}} does. It is {fields!r}."
        )
    for name, pattern in fields.items():
        if not isinstance(name, str) or not name or "/" in name or name in ("name", SAMPLE):
            raise SourceError(
                f"{name!r} cannot name a field. Use text without a slash, other than 'name' and "
                f"'{SAMPLE}'."
            )
        if not isinstance(pattern, str):
            raise SourceError(f"The pattern of {name!r} must be text, not {pattern!r}.")
