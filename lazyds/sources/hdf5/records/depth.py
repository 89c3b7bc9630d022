"""Errors for records that were looked for at the wrong depth."""

import glob
import os

import numpy as np

from lazyds.errors import SourceError
from lazyds.sources.hdf5.records.keys import IN_ATTR
from lazyds.sources.hdf5.records.options import EACH_FILE, RecordOptions
from lazyds.sources.hdf5.records.survey import RecordSurvey
from lazyds.sources.variable_names import name_text


def check_depth(survey: RecordSurvey, options: RecordOptions) -> None:
    """Refuse, where no keys were chosen, what cannot all be records of one sort."""
    if 0 < len(survey.lone) < len(survey):
        group = np.setdiff1d(np.arange(len(survey)), survey.lone)[0]
        raise SourceError(
            f"record={options.record!r} fits both groups, such as the {survey.where(group)}, and "
            f"datasets, such as the {survey.where(survey.lone[0])}. Narrow the pattern, or list "
            "the keys= of one sort and pass on_missing='skip'. A lone dataset's key is 'data'."
        )
    is_shared = any(key.records > 1 for key in survey.keys.values())
    if options.record is None and not is_shared and (advice := deeper_advice(survey, options)):
        raise SourceError(f"{advice} If not, list the keys= to read.")


def deeper_advice(survey: RecordSurvey, options: RecordOptions) -> str | None:
    """How to take the groups within the records for records, if some hold nothing else."""
    nested, direct = np.zeros((2, len(survey)), bool)
    for key in survey.keys.values():
        places = key.by_record(len(survey))
        is_own = (places.form >= 0) & (places.offset != IN_ATTR)
        is_own[np.array(key.inherited[::2], np.int64)] = False
        (nested if b"/" in key.path else direct)[is_own] = True
    parents = np.flatnonzero(nested & ~direct).tolist()
    if not parents or options.record == EACH_FILE:
        return None
    paths = {name_text(survey.groups[record]) for record in parents}
    if len(paths) == 1 and options.record is None:
        option = f"group={paths.pop()!r}"
    elif len(parents) == len(survey):
        option = f"record={(options.record or '*') + '/*'!r}"
    else:
        below = [path.removeprefix(f"/{options.group}").lstrip("/") for path in paths]
        # Letter by letter: the start that the names share tells them from the other records.
        start = glob.escape(os.path.commonprefix(below))  # noqa: RUF071
        option = f"record={start + '*' * (len(below) > 1) + '/*'!r}"
    return (
        f"The {survey.where(parents[0])} holds only groups. If those are the records, pass "
        f"{option}."
    )
