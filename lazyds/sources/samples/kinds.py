"""What a field's files hold."""

import re
from collections.abc import Mapping
from typing import Literal, TypeAlias, get_args

from lazyds.errors import SourceError
from lazyds.sources.archives.listing import SUFFIXES
from lazyds.sources.wording import some

FieldKind: TypeAlias = Literal["image", "mask", "array", "int", "text", "bytes"]
FIELD_KINDS: tuple[FieldKind, ...] = get_args(FieldKind)

_BY_SUFFIX: dict[str, FieldKind] = {
    **dict.fromkeys(SUFFIXES, "image"),
    ".npy": "array",
    ".cls": "int",
    ".txt": "text",
    ".json": "text",
}
_MASK_NAME = re.compile(r"(?i)mask|label|annot|depth|dispar|(^|_)(seg|gt)")


def kind_by_suffix(field: str, examples: Mapping[str, str]) -> FieldKind:
    """The kind of a field, given one of its files for each suffix that they have."""
    found = {_BY_SUFFIX.get(suffix, "bytes"): name for suffix, name in examples.items()}
    if len(found) > 1:
        raise SourceError(
            f"The files of {field!r} are of several kinds, {list(found)}: "
            f"{some(found.values())}. End its pattern with a suffix, or give it a kind in kinds=."
        )
    return next(iter(found))


def mask_doubt(field: str) -> str | None:
    """A warning for a field that its suffix made an image, if it is named as masks are."""
    if not _MASK_NAME.search(field):
        return None
    return (
        f"{field!r} is read as RGB images, which loses the ids of a mask and the low bits of a "
        f"depth map. To keep its values, pass kinds={{{field!r}: 'mask'}}, and otherwise "
        f"kinds={{{field!r}: 'image'}}."
    )


def unmoved_doubt(field: str, size: int) -> str:
    """A warning for an array that lay over its image, until `size` cropped and resized that."""
    return (
        f"{field!r} has the proportions of its image, but size={size} crops and resizes only "
        "images and masks, so their pixels no longer correspond. Leave size out, and give the "
        f"adapter augment=[CenterCrop({size})] and masks=[{field!r}]."
    )
