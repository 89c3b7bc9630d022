"""The options that say how a file's arrays are laid out."""

import numbers
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self, TypeAlias

from lazyds.errors import SourceError
from lazyds.sources.options import check_choice, frozen_names

SampleDim: TypeAlias = str | int | None
Dims: TypeAlias = Mapping[str, Sequence[str]] | None
# The `sample_dim` that makes each file one sample.
EACH_FILE = "file"


@dataclass(frozen=True)
class ArrayOptions:
    """A source's options of these names, checked. `dims` keeps the order of its patterns."""

    sample_dim: SampleDim = None
    dims: tuple[tuple[str, tuple[str, ...]], ...] = ()
    decode_cf: bool = False
    images: tuple[str, ...] = ()

    @classmethod
    def of(cls, source: Any) -> Self:
        axis, decode_cf = source.sample_dim, getattr(source, "decode_cf", False)
        if (
            isinstance(axis, bool)
            or axis == ""
            or not isinstance(axis, str | numbers.Integral | None)
        ):
            raise SourceError(
                f"sample_dim must be a dimension's name, an axis number or 'file', not {axis!r}."
            )
        check_choice("decode_cf", decode_cf, (False, True))
        images = frozen_names("images", getattr(source, "images", None)) or ()
        axis = int(axis) if isinstance(axis, numbers.Integral) else axis
        return cls(axis, _dims(source.dims), bool(decode_cf), tuple(sorted(images)))

    def in_key(self) -> dict[str, Any]:
        """The options for a cache key. Defaults are left out, so that older caches are found."""
        given = {name: each for name, each in vars(self).items() if each}
        return given | ({} if self.sample_dim is None else {"sample_dim": self.sample_dim})

    @property
    def names_layout(self) -> bool:
        """Whether the user has said what the axes are, so that there is nothing to doubt."""
        return self.sample_dim is not None or bool(self.dims)


def _dims(dims: Any) -> tuple[tuple[str, tuple[str, ...]], ...]:
    def is_names(names: Any) -> bool:
        is_list = isinstance(names, list | tuple) and all(n and isinstance(n, str) for n in names)
        return is_list and len(set(names)) == len(names)

    if dims is None:
        return ()
    if not isinstance(dims, Mapping) or not all(
        isinstance(pattern, str) and is_names(names) for pattern, names in dims.items()
    ):
        raise SourceError(
            "dims must map each pattern to a tuple of distinct names, one for each axis, such as "
            f"{{'fields/*': ('sample', 'y', 'x')}}, not {dims!r}."
        )
    return tuple((pattern, tuple(names)) for pattern, names in dims.items())
