"""The survey of several files, put together from one that is saved for each."""

import functools
from array import array
from collections.abc import Sequence
from typing import Any

import numpy as np
from h5py import h5t

from lazyds.fetch.in_place import SourceFile
from lazyds.fetch.workspace import Workspace
from lazyds.model.runs import Rows, offsets_of
from lazyds.sources.hdf5.records.keys import Form, Key
from lazyds.sources.hdf5.records.options import AxisKind, RecordOptions
from lazyds.sources.hdf5.records.pattern_walk import walk_for
from lazyds.sources.hdf5.records.survey import RecordSurvey
from lazyds.sources.hdf5.records.walk import survey_files
from lazyds.sources.saved_index import SavedIndex


def survey_apart(
    workspace: Workspace,
    files: Sequence[SourceFile],
    names: Sequence[str],
    options: RecordOptions,
    key: object,
) -> RecordSurvey:
    """What `survey_files` gives. It walks only the files that it has not seen under this `key`."""
    survey = RecordSurvey(files)
    for number, file in enumerate(files):
        name = names[number : number + 1]
        save = functools.partial(_save, file, name, options)
        label = file.label.rpartition("/")[2]
        _add(
            survey,
            number,
            SavedIndex.made(workspace, "index", label, [key, file.stamp, name], save),
        )
    return survey


def _save(
    file: SourceFile, names: Sequence[str], options: RecordOptions, saved: SavedIndex
) -> None:
    survey = survey_files([file], options, walk_for(options, names))
    keys, lengths = {}, [np.empty(0, np.int64)]
    for path, key in survey.keys.items():
        forms = []
        for form in key.forms:
            # NumPy's own descriptions of a dtype leave out what h5py notes of strings and enums.
            dtype = h5t.py_create(form.dtype, logical=True).encode().hex()
            at = None if form.lengths is None else len(lengths)
            lengths += [] if form.lengths is None else [form.lengths]
            forms.append([form.shape, dtype, form.units, at, form.packing])
        about = [key.path.hex(), key.tag, key.property_type, key.problem, key.is_image]
        keys[path] = [about, forms]
    numbers = [survey.counts, survey.lone]
    numbers += [each for key in survey.keys.values() for each in (key.entries, key.inherited)]
    facts = {
        "names": survey.names,
        "groups": [each.decode("latin-1") for each in survey.groups],
        "holders": [each.decode("latin-1") for each in survey.holders],
        "strays": survey.strays,
        "keys": list(keys.items()),
    }
    saved.save(facts, **_packed("numbers", numbers), **_packed("lengths", lengths))


def _add(survey: RecordSurvey, number: int, saved: SavedIndex) -> None:
    """Add one file's records after those that the survey has."""
    facts, first, first_holder = saved.facts, len(survey), len(survey.holders)
    (counts, lone, *numbers), lengths = _unpacked(saved, "numbers"), _unpacked(saved, "lengths")
    survey.names += facts["names"]
    survey.groups += [each.encode("latin-1") for each in facts["groups"]]
    survey.holders += [each.encode("latin-1") for each in facts["holders"]]
    survey.strays += facts["strays"]
    _extend(survey.file_of, np.full(len(counts), number))
    _extend(survey.counts, counts)
    _extend(survey.lone, lone + first)
    dtype_of = functools.cache(lambda encoded: h5t.decode(bytes.fromhex(encoded)).dtype)
    each_key = zip(facts["keys"], numbers[::2], numbers[1::2], strict=True)
    for (name, (about, forms)), entries, inherited in each_key:
        path, tag, property_type, problem, is_image = about
        key = survey.keys.setdefault(name, Key(bytes.fromhex(path)))
        key.note(tag and AxisKind(tag), property_type, survey.files[number].label)
        key.problem, key.is_image = problem or key.problem, is_image
        _extend(key.entries, entries.reshape(-1, 4) + np.array([first, len(key.forms), 0, 0]))
        _extend(key.inherited, inherited.reshape(-1, 2) + np.array([first, first_holder]))
        key.forms += [
            Form(tuple(shape), dtype_of(dtype), units, None if at is None else lengths[at], packing)
            for shape, dtype, units, at, packing in forms
        ]
    saved.release()


def _packed(name: str, arrays: Sequence[Any]) -> dict[str, Rows]:
    edges = offsets_of(np.array([len(each) for each in arrays]))
    return {name: np.concatenate([np.asarray(each) for each in arrays]), f"{name}_edges": edges}


def _unpacked(saved: SavedIndex, name: str) -> list[Rows]:
    return np.split(np.array(saved[name]), saved[f"{name}_edges"][1:-1])


def _extend(numbers: "array[int]", more: Rows) -> None:
    numbers.frombytes(more.astype(np.int64).tobytes())
