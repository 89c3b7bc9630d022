"""A fingerprinter that knows other libraries' lazy arrays by their files."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from dask.task_spec import DataNode

from lazyds.convert.columns import VariableRoot
from lazyds.fetch.workspace import Workspace
from lazyds.fingerprint.foreign.inputs import ForeignInputs
from lazyds.fingerprint.foreign.reads import LazyArray, LazyRead, is_reader, with_reads
from lazyds.fingerprint.hashing import Fingerprinter, UnidentifiedError
from lazyds.model.provenance import KnownRoot, Provenance, Root, key_of

_STAGE = "values"


class FilePrinter(Fingerprinter):
    """A stream's state uses the plain one, which reads no file.

    A variable without dask counts by its values, whether or not they are loaded. Its files only
    save reading those again: the digest of the values is remembered for each state of the files.

    Attributes:
        keyed: The lazy arrays whose files count in the digests that it gave.
    """

    wrapper_modules = ("xarray.core", "xarray.coding")

    def __init__(
        self,
        file_digest: Callable[[str], str],
        inputs: ForeignInputs,
        workspace: Workspace,
        *,
        versioned: bool,
    ) -> None:
        super().__init__(file_digest, versioned=versioned)
        self.keyed: set[LazyArray] = set()
        self._inputs, self._workspace = inputs, workspace
        self._lazies: dict[int, LazyArray] = {}
        self._keys: dict[Root, str] = {}
        self._unsaved: dict[tuple[str, str], str] = {}

    def save(self) -> None:
        """Remember the digests of values that were read.

        Raises:
            UnidentifiedError: They may not be what the files hold.
        """
        self._inputs.save()
        self._inputs.glance()
        if self._unsaved:
            self._inputs.confirm()
            self._inputs.check()
        for (name, state), key in self._unsaved.items():
            self._workspace.remember(_STAGE, name, state, key.__str__)

    def _data(self, value: Any) -> Iterable[str] | None:
        if is_reader(value):
            value = LazyRead(LazyArray(value))
        if isinstance(value, LazyRead):
            self.keyed.add(value.lazy)
            return self._inputs.digests([value])
        return super()._data(value)

    def _graph(self, graph: Mapping[Any, Any], known: dict[Any, str]) -> dict[Any, str]:
        graph = with_reads(graph, self._lazies)
        held = (node.value for node in graph.values() if isinstance(node, DataNode))
        self._inputs.digests(each for each in held if isinstance(each, LazyRead))
        return super()._graph(graph, known)

    def _key(self, provenance: Provenance) -> str:
        return key_of(self._with_known_values(provenance))

    def _with_known_values(self, node: Provenance) -> Provenance:
        if isinstance(node, tuple):
            same = type(node)(map(self._with_known_values, node))
            getattr(same, "__dict__", {}).update(getattr(node, "__dict__", {}))
            return same
        if isinstance(node, VariableRoot):
            if node not in self._keys:
                self._keys[node] = self._values(node)
            return KnownRoot(node.token, self._keys[node])
        return node

    def _values(self, root: VariableRoot) -> str:
        lazy = LazyArray(root.variable)
        try:
            states = self._inputs.digests([LazyRead(lazy)] if lazy.readers else [])
        except UnidentifiedError:
            states = []
        if not (states and lazy.is_stock):
            return root.key()
        if known := self._workspace.recall(_STAGE, root.name, states[0]):
            return str(known)
        key = self._unsaved[root.name, states[0]] = root.key()
        return key
