"""The table that a saved layout of samples stands for."""

from collections.abc import Mapping, Sequence
from typing import Any

from lazyds.errors import SourceError
from lazyds.imaging.decode import ImageDecoder
from lazyds.imaging.masks import DECODED_MASK_ATTRS, ENCODED_MASK_ATTRS, PIXEL_DIMS
from lazyds.model.arrays import PackedTextColumn
from lazyds.model.column import SliceView
from lazyds.model.table import SAMPLE, Field, Ragged, Table
from lazyds.sources.archives.members import MemberIndex
from lazyds.sources.samples import columns
from lazyds.sources.samples.files import FieldFiles
from lazyds.sources.samples.survey import images_of_masks
from lazyds.sources.saved_index import SavedIndex


def table_from_layout(
    index: MemberIndex, samples: SavedIndex, size: int | None, attrs: dict[str, Any]
) -> Table:
    """The variables of a saved layout."""
    described = samples.facts["fields"]
    kinds = {each["name"]: each["kind"] for each in described}
    images = [FieldFiles(index, samples, number) for number in images_of_masks(kinds)]
    fields, ragged = {}, {}
    for number, facts in enumerate(described):
        files = FieldFiles(index, samples, number)
        field = fields[facts["name"]] = _field(files, facts, images, size or 0)
        if facts["is_ragged"]:
            starts = SliceView(samples.column(f"edges_{number}"), 0, len(files))
            ragged[field.dims[0]] = Ragged(starts, samples.column(f"counts_{number}"))
    names = PackedTextColumn(samples.column("name_utf8"), samples.column("name_offsets"))
    table = Table({**fields, "name": Field((SAMPLE,), names)}, ragged, attrs)
    for name in fields.keys() & table.sizes.keys():
        raise SourceError(f"The field {name!r} has the name of a dimension. Give it another name.")
    return table


def _field(
    files: FieldFiles, facts: Mapping[str, Any], images: Sequence[FieldFiles], size: int
) -> Field:
    name, kind = facts["name"], facts["kind"]
    if kind == "int":
        return Field((SAMPLE,), files.samples.column(f"values_{files.number}"))
    if kind == "text":
        return Field((SAMPLE,), columns.TextFileColumn(files))
    if kind == "array":
        shape, dtype = facts["shape"], facts["dtype"]
        inner = [f"{name}_dim{axis + 1}" for axis in range(len(shape))]
        own = [f"{name}_values", *inner] if facts["is_ragged"] else inner
        axis = facts.get("pixel_axis")
        attrs = {} if axis is None else {PIXEL_DIMS: own[axis : axis + 2]}
        if facts["is_ragged"]:
            return Field(tuple(own), columns.RaggedArrayFileColumn(files, shape, dtype), attrs)
        return Field((SAMPLE, *own), columns.ArrayFileColumn(files, shape, dtype), attrs)
    if facts["is_ragged"]:
        upright = bool(files.exif_orientation)
        marks = {
            "image": ImageDecoder("RGB", upright).attrs(),
            "mask": {**ENCODED_MASK_ATTRS, **({"exif_orientation": True} if upright else {})},
        }
        unchecked = None if files.samples.facts["is_checked"] else kind
        content = columns.FileBytesColumn(files, unchecked, images)
        return Field((f"{name}_byte",), content, dict(marks.get(kind, {})))
    if kind == "image":
        return Field((SAMPLE, "channel", "y", "x"), columns.SquareImageColumn(files, size))
    ids = columns.SquareMaskColumn(files, images, size, facts["dtype"])
    return Field((SAMPLE, "y", "x"), ids, dict(DECODED_MASK_ATTRS))
