"""What ties a saved state to its data and its order, and the check before it is resumed."""

import contextlib
import numbers
import os
from collections.abc import Mapping
from typing import Any

import numpy as np

from lazyds.digests import digest_arrays, digest_json
from lazyds.errors import DatasetError
from lazyds.fingerprint.hashing import Fingerprinter, UnidentifiedError
from lazyds.model.column import Column
from lazyds.model.table import Table
from lazyds.torch.stream.order import Sampling

# Few, since reading each may take a whole chunk.
_SAMPLED_ROWS = 8


def describe_data(table: Table) -> dict[str, Any]:
    """The fields of a state that say which data it is of.

    `data` survives a move, and an edit to the code that derives the data. What lazyds did not
    open may have nothing to be known by but its values, so `rows` is a digest of a few of those.
    """
    printer, digests = Fingerprinter(os.path.basename, versioned=True), {}
    for name, column in table.columns():
        with contextlib.suppress(UnidentifiedError):
            digests[name] = printer.of(column)
    foreign = [
        column
        for name, column in sorted(table.columns(), key=lambda pair: pair[0])
        if name not in digests or (column.uses_dask and not printer.roots)
    ]
    fields = {"data": digest_json([sorted(table.fields), digests])}
    # Values that are random on each read tell nothing.
    if foreign and (rows := _digest_rows(foreign)) == _digest_rows(foreign):
        fields["rows"] = rows
    return fields


def _digest_rows(columns: list[Column]) -> str:
    return digest_arrays(
        each.take(np.unique(np.linspace(0, len(each) - 1, _SAMPLED_ROWS).astype(np.int64)))
        for each in columns
        if len(each)
    )


def describe_order(sampling: Sampling) -> dict[str, Any]:
    """All that decides the order but the epoch, as a state has it."""
    blocks, cumulative = sampling.blocks, sampling.cumulative
    return {
        "samples": sampling.size,
        "seed": sampling.seed,
        "shuffle": sampling.shuffle,
        "blocks": blocks and f"{blocks.per_window} of {blocks.rows} rows",
        "weights": None if cumulative is None else digest_arrays([cumulative]),
        **({"epoch_size": sampling.epoch_size} if sampling.epoch_size else {}),
    }


def checked_place(
    state: Mapping[str, Any], data: Mapping[str, Any], order: Mapping[str, Any], size: int
) -> tuple[int, int]:
    """A state's epoch and position, if it is of this data and order, with epochs of this size."""
    if not (
        isinstance(state, Mapping)
        and state.get("version") == 1
        and {"data", "epoch", "position"} <= set(state)
        and isinstance(state.get("order"), Mapping)
    ):
        raise DatasetError(
            "This is not what this StreamDataset's state_dict returns. Pass that dict alone, and "
            "not the checkpoint that holds it."
        )
    differences = [
        f"{name} was {state['order'].get(name)!r} and is now {order.get(name)!r}"
        for name in {**order, **state["order"]}
        if state["order"].get(name) != order.get(name)
    ]
    if state["data"] != data["data"]:
        differences.insert(0, "it read other data, other rows of it, or other keys")
    elif "rows" in state and state["rows"] != data.get("rows", state["rows"]):
        differences.insert(0, "it read other data, as the values of some rows show")
    if differences:
        raise DatasetError(
            f"The state is of another stream: {'; '.join(differences)}. Resuming would repeat or "
            "lose samples. Make the stream as it was, or start afresh with set_epoch."
        )
    return _whole(state, "epoch", 2**62), _whole(state, "position", size)


def _whole(state: Mapping[str, Any], name: str, most: int) -> int:
    value = state[name]
    # A checkpoint may have turned numbers into arrays or tensors.
    value = value.item() if getattr(value, "shape", None) == () else value
    is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if not (is_number and 0 <= value <= most and value == int(value)):
        raise DatasetError(
            f"The state is damaged: no stream of this data has the {name} {value!r}. Use another "
            "checkpoint, or start afresh with set_epoch."
        )
    return int(value)
