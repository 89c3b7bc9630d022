"""What decides a computation's values besides the objects in its tasks.

It is hashed apart from them. So it leaves the keys of other computations as they were, and a
stream's state, which must survive a move of its files, leaves it out.
"""

import contextlib
import os
import types
from typing import Any, NamedTuple

import numpy as np

from lazyds.convert.blocks import Block
from lazyds.digests import digest_json
from lazyds.fingerprint.code import is_library, module_of
from lazyds.fingerprint.folders import MOST_FILES, listing_digest, reads_files
from lazyds.fingerprint.hashing import Fingerprinter, UnidentifiedError
from lazyds.fingerprint.reach import Reach
from lazyds.model.column import Column, ContentRoot
from lazyds.model.provenance import KnownRoot, roots_of
from lazyds.storage.urls import is_url, redact


class IndirectInputs(NamedTuple):
    """Their digests, and whether the computation reads files in a way that those may miss.

    Attributes:
        listings: Digests of the folders and patterns that it names, by their last parts.
    """

    digests: list[str]
    listings: dict[str, list[str]]
    reads_files: bool


def indirect_inputs(printer: Fingerprinter) -> IndirectInputs:
    """The indirect inputs of all that `printer` has hashed."""
    met = printer.met()
    reach = Reach(met)
    digests = {*attribute_digests(printer, reach), *_paths(printer), *_unpickled(printer, met)}
    called = {each.__name__ for each in met if _is_outside_function(each)}
    # A version stands in for what users' functions do with a folder.
    texts = {os.fsdecode(each) for each in met if isinstance(each, str | os.PathLike)}
    names, texts = (called, texts) if printer.versioned else (called | reach.names, reach.texts)
    listings: dict[str, list[str]] = {}
    if reads := reads_files(names, texts):
        for text in sorted(texts - printer.files):
            if digest := _listing(printer, text):
                listings.setdefault(os.path.basename(os.path.normpath(text)), []).append(digest)
    return IndirectInputs(sorted(digests), listings, reads or bool(printer.files))


def attribute_digests(printer: Fingerprinter, reach: Reach) -> list[str]:
    """Digests of what code gets from modules, accessors and the attributes of functions."""
    if printer.versioned:
        hashed = set(map(id, printer.met()))
        held = Reach(reach.indirect.values()).data
        return [printer.of(each) for each in held if id(each) not in hashed]
    digests = []
    for label, values in reach.indirect.items():
        with contextlib.suppress(*[UnidentifiedError] * (label in reach.optional)):
            digests += [f"{label}={printer.of(each)}" for each in values]
    return sorted(digests)


def _paths(printer: Fingerprinter) -> list[str]:
    """Paths that are data count as text too. One file alone, such as weights, is free to move."""
    arrays = [each for each in printer.met() if isinstance(each, np.ndarray) and each.dtype == "O"]
    lists = [[str(each) for each in array.flat] for array in arrays]
    lists = [each for each in lists if not printer.files.isdisjoint(each)]
    if len(printer.files) > 1:
        lists += [[path, printer.of(path)] for path in printer.files]
    return list(map(digest_json, lists))


def _unpickled(printer: Fingerprinter, met: list[Any]) -> list[str]:
    """Data in memory is pickled with its last key, and may have been edited before or since."""
    return [
        ContentRoot(each.part if isinstance(each, Block) else each).key()
        for each in met
        if isinstance(each, Block) or (isinstance(each, Column) and not each.uses_dask)
        if any(isinstance(root, KnownRoot) for root in roots_of(each.provenance))
    ]


def _is_outside_function(value: Any) -> bool:
    is_function = isinstance(value, types.FunctionType | types.BuiltinFunctionType | type)
    return is_function and is_library(value) and not module_of(value).startswith(("dask", "lazyds"))


def _listing(printer: Fingerprinter, text: str) -> str | None:
    # In a user's function a URL may be part of a message. Given to a reader, it is an input.
    if is_url(text) and not (printer.user_code or printer.versioned):
        raise UnidentifiedError(f"data read from {redact(text)}", is_data=False)
    try:
        return listing_digest(text)
    except OverflowError:
        if printer.versioned:
            return None
        what = f"the folder {text!r} of more than {MOST_FILES:,} files"
        raise UnidentifiedError(what, is_data=False) from None
