"""Finding the variables that `keys` and `group` name, through groups and links. Reads no data."""

import contextlib
import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import h5py

from lazyds.errors import MissingFileError, SourceError
from lazyds.fetch.in_place import SourceFile
from lazyds.fetch.workspace import Workspace
from lazyds.sources.arrays.ragged import FORMAT_ATTRS
from lazyds.sources.hdf5.arrays.links import Backing, Link, LinkKind
from lazyds.sources.hdf5.arrays.variables import (
    DatasetStorage,
    FileVariable,
    dataset_variables,
    is_bare_dimension,
)
from lazyds.sources.hdf5.attrs import read_attrs
from lazyds.sources.hdf5.handles import flush_writers, opened, unreadable
from lazyds.sources.hdf5.sizes import MOST_DEPTH
from lazyds.sources.hdf5.types import is_verbatim
from lazyds.sources.variable_names import collision, name_text, variable_name
from lazyds.storage.local import LocalFile

MOST_OBJECTS = 5000
# HDF5's own limit on links that lead to links.
_MOST_HOPS = 16
_MOST_LISTED = 40
_NETCDF_ATTRS = ("_NCProperties", "_nc3_strict")
# Where MATLAB keeps the contents of cells and objects, under names that mean nothing.
_MATLAB_GROUPS = ("#refs#", "#subsystem#")


class _Node(NamedTuple):
    file: SourceFile
    obj: Any


class ArrayWalk:
    """What one file holds under `group`: everything, or what `keys` maps new names to.

    Attributes:
        variables: Each variable by name.
        left_out: Why each thing that cannot be a variable was left out.
        attrs: Those of the root and the group, and under dotted names those of groups below.
        unasked: The coordinates that `keys` did not name, but what it named has.
        links: Each other file that was needed. One comes after the file that names it.
    """

    def __init__(
        self,
        workspace: Workspace,
        file: SourceFile,
        group: str,
        keys: Mapping[str, str] | None,
        *,
        follow: bool,
        listed_coordinates: bool = False,
    ) -> None:
        self.variables: dict[str, FileVariable] = {}
        self.left_out: dict[str, str] = {}
        self.unasked: set[str] = set()
        self.links: dict[Link, LocalFile] = {}
        self._workspace, self.file, self._follow, self._visited = workspace, file, follow, 0
        with opened(file) as root, self._reach(_Node(file, root), group) as base:
            if base is None or not isinstance(base.obj, h5py.Group):
                raise SourceError(
                    f"{file.label} has no group {group!r}. It holds {_listing(root)}. Name one of "
                    "its groups with group=, or datasets with keys=."
                )
            self.attrs = read_attrs(root, _NETCDF_ATTRS) | read_attrs(base.obj, _NETCDF_ATTRS)
            if keys is None:
                self._visit(base, "", ())
            # In an order that the keys' own does not change, since `links` goes into the identity.
            for name, path in sorted((keys or {}).items()):
                self._select(base, name, path)
            if keys is not None:
                self._add_coordinates(_Node(file, root), variable_name(group), listed_coordinates)

    def _add_coordinates(self, root: _Node, group: str, listed: bool) -> None:
        """Add the chosen variables' dimension scales, and perhaps the coordinates they list."""
        own = [each for each in self.variables.values() if each.storage.file == self.file]
        paths = {variable_name(each.storage.path) for each in own}
        wanted = {scale for each in own for scale in each.scales if scale}
        for each in own if listed else ():
            beside = variable_name(name_text(each.storage.path).rpartition("/")[0])
            names = str(each.attrs.get("coordinates", "")).split()
            wanted.update(f"{beside}.{name}".lstrip(".") for name in names)
        for path in sorted(wanted - paths):
            if (name := path.removeprefix(f"{group}.")) not in self.variables:
                self._search(root, name, path)
                self.unasked.add(name)

    def _select(self, base: _Node, name: str, path: str) -> None:
        before = len(self.variables)
        with self._reach(base, path) as node:
            if node is None:
                self._search(base, name, variable_name(path))
            else:
                self._visit(node, name, ())
        if name in self.left_out:
            raise SourceError(
                f"{path!r} in {self.file.label} cannot be read: {self.left_out[name]}. Leave it "
                "out of keys=."
            )
        if len(self.variables) == before:
            raise SourceError(
                f"{self.file.label} has no dataset {path!r}. Choose keys from {_listing(base.obj)}."
            )

    def _search(self, node: _Node, name: str, wanted: str) -> None:
        """Find a variable by its own name, in which a dot may stand for a group or a field."""
        if isinstance(node.obj, h5py.Dataset):
            if not is_bare_dimension(node.obj):
                self._add_dataset(node, name, wanted)
            return
        parts = wanted.split(".")
        for cut in range(1, len(parts) + 1):
            link = ".".join(parts[:cut])
            with self._reach(node, link) as child:
                if child is not None and link.strip("."):
                    self._search(child, name, ".".join(parts[cut:]))

    def _visit(self, node: _Node, name: str, above: tuple[Any, ...]) -> None:
        self._visited += bool(above)
        if self._visited > MOST_OBJECTS or len(above) > MOST_DEPTH:
            raise SourceError(
                f"{self.file.label} has more than {MOST_OBJECTS} groups and datasets, or groups "
                f"more than {MOST_DEPTH} deep. If it has one group for each record, open it with "
                "lazyds.Records. Otherwise choose with keys= or group=."
            )
        if isinstance(node.obj, h5py.Dataset):
            if not is_bare_dimension(node.obj):
                self._add_dataset(node, name, None)
        elif node.obj in above:
            self.left_out[name] = "it links back to a group that holds it"
        elif isinstance(node.obj, h5py.Group):
            prefix = f"{name}." if name else ""
            for key, value in read_attrs(node.obj).items() if name else ():
                self.attrs.setdefault(prefix + key, value)
            for link in (each for each in node.obj if each not in _MATLAB_GROUPS):
                inner = prefix + variable_name(link).removeprefix("_nc4_non_coord_")
                with self._reach(node, link) as child:
                    if child is None:
                        self.left_out[inner] = "it is a link to nothing"
                    else:
                        self._visit(child, inner, (*above, node.obj))

    @contextlib.contextmanager
    def _reach(self, node: _Node, path: str | bytes) -> Iterator[_Node | None]:
        with contextlib.ExitStack() as stack:
            yield self._resolve(node, path, stack, [])

    def _resolve(
        self, node: _Node, path: str | bytes, stack: contextlib.ExitStack, hops: list[Any]
    ) -> _Node | None:
        """Follow a path link by link: HDF5 would open other files without saying which."""
        raw = path.encode() if isinstance(path, str) else path
        found: _Node | None = _Node(node.file, node.obj.file["/"]) if raw[:1] == b"/" else node
        for part in (part for part in raw.split(b"/") if part not in (b"", b".")):
            if found is None or not isinstance(found.obj, h5py.Group):
                return None
            links = found.obj.id.links
            if not links.exists(part) or len(hops) > _MOST_HOPS:
                return None
            kind = links.get_info(part).type
            if kind == h5py.h5l.TYPE_HARD:
                try:
                    found = _Node(found.file, found.obj[part])
                except KeyError as error:
                    raise unreadable(found.file, error) from error
                continue
            hops.append(target := links.get_val(part))
            if kind == h5py.h5l.TYPE_EXTERNAL:
                name, target = target
                _, file = self._linked(found.file, name_text(name), "EXT", part)
                found = _Node(file, stack.enter_context(opened(file)))
            found = self._resolve(found, target, stack, hops)
        return found

    def _linked(
        self, holder: SourceFile, name: str, kind: LinkKind, user: str | bytes
    ) -> tuple[Link, LocalFile]:
        link = Link(name, kind, holder.path if isinstance(holder, LocalFile) else holder.label)
        if link not in self.links:
            need = f"{name_text(user)!r} in {holder.label} needs the file {name}"
            otherwise = "or pass keys= or group= that do not need it."
            if not self._follow:
                raise SourceError(
                    f"{need}, and links in a remote or packed file are not followed. Put both "
                    f"on disk, unpacked, {otherwise}"
                )
            path = link.locate()
            if path is None:
                raise MissingFileError(f"{need}, which is missing. Put it beside it, {otherwise}")
            flush_writers(path)
            self.links[link] = self._workspace.watch(path)
        return link, self.links[link]

    def _add_dataset(self, node: _Node, name: str, field: str | None) -> None:
        storage = self._storage(node)
        if f".{name}".endswith(".indptr"):
            # `keys` may name a sparse matrix's arrays, and not the group that says how they lie.
            said = read_attrs(node.obj.parent)
            for key in said.keys() & FORMAT_ATTRS:
                self.attrs.setdefault(name.removesuffix("indptr") + key, said[key])
        for fields, variable in (
            [((), storage)] if isinstance(storage, str) else dataset_variables(node.obj, storage)
        ):
            inner = ".".join(map(variable_name, fields))
            if field not in (None, inner):
                continue
            full = f"{name}.{inner}" if inner and field is None else name
            if isinstance(variable, str):
                self.left_out[full] = variable
            elif (other := self.variables.setdefault(full, variable)) is not variable:
                raise collision(full, other.storage.label, variable.storage.label)

    def _storage(self, node: _Node) -> DatasetStorage | str:
        """Where a dataset's bytes are, or the reason why it has none that can be read."""
        file, dataset = node
        if dataset.shape is None:
            return "it has a null dataspace, so no shape and no values"
        try:
            dtype = dataset.dtype
        except (TypeError, ValueError) as error:
            return f"h5py cannot read its type ({error})"
        is_filtered = bool(dataset.id.get_create_plist().get_nfilters())
        storage = DatasetStorage(
            file, dataset.name, dataset.shape, dtype, dataset.chunks, is_filtered
        )
        if dataset.is_virtual:
            return replace(storage, backing=tuple(self._backing(node, 0)))
        if dataset.external:
            if not is_verbatim(dataset.id.get_type()):
                return "it is stored in a raw file, in a type that HDF5 has to convert"
            return replace(storage, segments=tuple(self._segments(node, storage)))
        return storage

    def _segments(
        self, node: _Node, storage: DatasetStorage
    ) -> Iterator[tuple[LocalFile, int, int]]:
        needed = math.prod(storage.shape) * storage.dtype.itemsize
        for name, offset, room in node.obj.external:
            if size := min(room, needed):
                _, file = self._linked(node.file, name, "EXTFILE", storage.path)
                if file.stamp.size < offset + size:
                    raise SourceError(
                        f"{storage.label} needs {offset + size} bytes of {file.label}, which has "
                        f"only {file.stamp.size}. Copy that file again."
                    )
                yield file, offset, size
                needed -= size

    def _backing(self, node: _Node, depth: int) -> Iterator[Backing]:
        dataset = node.obj
        what = f"The virtual dataset {dataset.name!r} in {node.file.label}"
        for source in dataset.virtual_sources():
            if "%b" in source.file_name + source.dset_name or depth > _MOST_HOPS:
                raise SourceError(
                    f"{what} names its sources by a pattern or in a circle, so a missing one "
                    "could not be told. Open the source files themselves, with a glob."
                )
            name, path = (text.replace("%%", "%") for text in (source.file_name, source.dset_name))
            rows = _rows_of(source.vspace, dataset.shape)
            with contextlib.ExitStack() as stack:
                start = _Node(node.file, dataset.file)
                if name != ".":
                    link, file = self._linked(node.file, name, "VDS", dataset.name)
                    start = _Node(file, stack.enter_context(opened(file)))
                    yield Backing(link, file, *rows)
                found = self._resolve(start, path, stack, [])
                if found is None or not isinstance(found.obj, h5py.Dataset):
                    raise SourceError(
                        f"{what} reads {path!r} in {start.file.label}, which has no such dataset. "
                        "Restore it, or pass keys= that do not need it."
                    )
                if found.file != start.file or found.obj.external:
                    raise SourceError(
                        f"{what} reads {path!r} in {start.file.label}, which lies in yet another "
                        "file. Open that file itself, or map it directly."
                    )
                if found.obj.is_virtual:
                    for each in self._backing(found, depth + 1):
                        yield Backing(each.link, each.file, *rows)


def _rows_of(space: Any, shape: tuple[int, ...]) -> tuple[int, int]:
    """The first row of a selection, and the one after its last."""
    if shape and space.get_select_type() == h5py.h5s.SEL_HYPERSLABS:
        # An unlimited selection has no bounds.
        with contextlib.suppress(RuntimeError, ValueError, TypeError):
            low, high = space.get_select_bounds()
            return low[0], min(high[0] + 1, shape[0])
    return 0, shape[0] if shape else 1


def _listing(group: h5py.Group) -> str:
    names: list[str] = []

    def note(name: str | bytes) -> bool | None:
        names.append(name_text(name))
        return len(names) > _MOST_LISTED or None

    group.visit_links(note)
    return f"{names[:_MOST_LISTED]}{' and more' if len(names) > _MOST_LISTED else ''}"
