"""What a source learns of its files once, kept in a stage as arrays that all processes share."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, Self

import numpy as np

from lazyds.fetch.workspace import Workspace
from lazyds.model.arrays import NpyColumn, reading_index
from lazyds.model.column import Array
from lazyds.threads import cached_property


class SavedIndex:
    """Some arrays and one JSON value, each opened on first use. It pickles as its path."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._arrays: dict[str, Array] = {}

    @classmethod
    def made(
        cls, workspace: Workspace, kind: str, name: str, key: object, save: Callable[[Self], object]
    ) -> Self:
        """The index for a JSON `key`. `save` fills an empty one, if it has not been made yet."""
        return cls(workspace.stage(kind, name, key, lambda draft: save(cls(draft))))

    def __reduce__(self) -> tuple[type[Self], tuple[Any, ...]]:
        return type(self), (self.folder,)

    def __getitem__(self, name: str) -> Array:
        array = self._arrays.get(name)
        if array is None:
            array = self._arrays[name] = self.column(name).array
        return array

    def column(self, name: str) -> NpyColumn:
        return NpyColumn(self.folder / f"{name}.npy")

    @cached_property
    def facts(self) -> Any:
        with reading_index(path := self.folder / "facts.json"):
            return json.loads(path.read_bytes())

    def save(self, facts: object = None, /, **arrays: Any) -> None:
        (self.folder / "facts.json").write_text(json.dumps(facts))
        for name, array in arrays.items():
            np.save(self.folder / f"{name}.npy", array, allow_pickle=False)

    def release(self) -> None:
        self._arrays = {}
