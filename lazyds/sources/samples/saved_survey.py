"""A survey's findings, saved for each archive of a per-file cache."""

from dataclasses import replace
from typing import Any

import numpy as np

from lazyds.fetch.workspace import Workspace
from lazyds.model.column import TEXT
from lazyds.model.runs import Rows
from lazyds.sources.archives.division import read_apart
from lazyds.sources.archives.zip_reading import BadMemberError
from lazyds.sources.samples.contents import ArrayForm
from lazyds.sources.samples.survey import SampleSurvey


def findings_apart(workspace: Workspace, survey: SampleSurvey) -> list[list[Any]]:
    """Each field's `findings`. Only the archives that were not surveyed before are read."""
    numbers = range(len(survey.kinds))

    def read(rows: Rows) -> list[Any]:
        own = replace(survey, members=survey.members[rows])
        found = [own.findings(number) or [None] * len(rows) for number in numbers]
        return [list(map(_as_json, sample)) for sample in zip(*found, strict=True)]

    key = [list(survey.kinds.items()), survey.is_sized, survey.skip, survey.exif_orientation]
    samples = read_apart(workspace, survey.index, list(survey.members.T), key, read)
    return [[_from_json(sample[number]) for sample in samples] for number in numbers]


def _as_json(finding: Any) -> Any:
    if isinstance(finding, ArrayForm):
        return [finding.shape, "T" if finding.dtype == TEXT else finding.dtype.str]
    if isinstance(finding, BadMemberError):
        return {"error": str(finding)}
    return finding.str if isinstance(finding, np.dtype) else finding


def _from_json(value: Any) -> Any:
    if isinstance(value, list):
        return ArrayForm(tuple(value[0]), np.dtype(value[1]))
    if isinstance(value, dict):
        return BadMemberError(value["error"])
    return np.dtype(value) if isinstance(value, str) else value
