"""The saved layout of a set of samples: which there are, and the form of each field.

In sample order it holds the names, and for the field at each place `n`: `members_n`, then
`values_n` if it holds numbers, or `edges_n` and `counts_n` if it is ragged.
"""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from lazyds.errors import SourceError
from lazyds.fetch.workspace import Workspace
from lazyds.model.arrays import pack_text
from lazyds.model.column import TEXT
from lazyds.model.runs import Rows, offsets_of
from lazyds.progress import printable
from lazyds.sources.archives.members import MemberIndex
from lazyds.sources.archives.report import Report
from lazyds.sources.archives.zip_reading import BadMemberError
from lazyds.sources.samples.alignment import pixel_axis, probe_orientation
from lazyds.sources.samples.contents import ArrayForm
from lazyds.sources.samples.grouping import group_members, incomplete_rows
from lazyds.sources.samples.kinds import FieldKind, kind_by_suffix
from lazyds.sources.samples.patterns import FieldPatterns
from lazyds.sources.samples.saved_survey import findings_apart
from lazyds.sources.samples.survey import SampleSurvey, images_of_masks
from lazyds.sources.saved_index import SavedIndex
from lazyds.sources.wording import counted, some


@dataclass(frozen=True)
class LayoutOptions:
    """The options of `Samples` that decide a layout."""

    fields: Mapping[str, str]
    kinds: Mapping[str, FieldKind]
    is_sized: bool
    skip_missing: bool
    skip_errors: bool
    exif_orientation: bool | None


def save_layout(
    workspace: Workspace, index: MemberIndex, options: LayoutOptions, stage: SavedIndex
) -> None:
    """Group the files of `index`, drop the samples that must go, and record the rest in `stage`."""
    patterns = FieldPatterns(options.fields)
    groups = group_members(index, patterns)
    kinds = {
        name: options.kinds.get(name) or kind_by_suffix(name, examples)
        for name, examples in zip(options.fields, groups.examples, strict=True)
    }
    if options.is_sized:
        _check_sizable(kinds)
    incomplete = incomplete_rows(index, groups, patterns, skip=options.skip_missing)
    rows = np.delete(np.arange(len(groups.names)), incomplete)
    survey = SampleSurvey(
        index,
        groups.members[rows],
        kinds,
        options.is_sized,
        options.skip_errors,
        options.exif_orientation,
    )
    images = [survey.members[:, each] for each in images_of_masks(kinds)]
    masks = [survey.members[:, at] for at, kind in enumerate(kinds.values()) if kind == "mask"]
    # Each read of a sized mask checks it too, so a per-file build need not reopen old archives.
    if options.exif_orientation is None and not (options.is_sized and workspace.per_file):
        for each in masks:
            probe_orientation(index, each, images)
    if workspace.per_file:
        findings = findings_apart(workspace, survey)
    else:
        findings = [survey.findings(number) for number in range(len(kinds))]
    errors = {
        at: each
        for found in findings
        for at, each in enumerate(found)
        if isinstance(each, BadMemberError)
    }
    if len(errors) == len(rows):
        raise SourceError(f"No sample in {index.facts['label']} can be used. {errors[0]}")
    bad = sorted(errors)
    report = _report(groups.names, incomplete, rows[bad], [errors[at] for at in bad[:1]])
    arrays: dict[str, Any] = {}
    described = []
    for number, (name, kind) in enumerate(kinds.items()):
        members = arrays[f"members_{number}"] = np.delete(survey.members[:, number], bad)
        found = [each for at, each in enumerate(findings[number]) if at not in errors]
        facts: dict[str, Any] = {"name": name, "kind": kind}
        counts = None
        if kind == "int":
            arrays[f"values_{number}"] = np.array(found, np.int64)
        elif kind == "array":
            form, counts = _common_form(found, index, members, name)
            facts |= {"shape": form.shape, "dtype": "T" if form.dtype == TEXT else form.dtype.str}
            if (images or masks) and form.dtype.kind in "biuf" and len(found[0].shape) > 1:
                picture = np.delete((images or masks)[0], bad)[:1]
                facts["pixel_axis"] = pixel_axis(index, picture, found[0].shape)
        elif kind == "mask" and options.is_sized:
            facts["dtype"] = np.result_type(*set(found)).name
        elif kind == "bytes" or (kind != "text" and not options.is_sized):
            counts = index["sizes"][members]
        if counts is not None:
            arrays |= {f"counts_{number}": counts, f"edges_{number}": offsets_of(counts)}
        described.append(facts | {"is_ragged": counts is not None})
    utf8, offsets = pack_text(groups.names[row] for row in np.delete(rows, bad).data)
    facts = {"fields": described, "is_checked": options.skip_errors, "report": asdict(report)}
    facts["exif_orientation"] = options.exif_orientation
    stage.save(facts, name_utf8=utf8, name_offsets=offsets, **arrays)


def _check_sizable(kinds: Mapping[str, FieldKind]) -> None:
    """Masks that were resized beside arrays that were not would no longer match them."""
    found = set(kinds.values())
    if "image" not in found and ("array" in found or "mask" not in found):
        raise SourceError(
            f"size crops and resizes images and their masks, but no field holds images: their "
            f"kinds are {dict(kinds)}, and arrays keep their shape. Leave size out."
        )


def _report(
    names: Sequence[str], incomplete: Rows, bad: Rows, first_error: Sequence[Exception]
) -> Report:
    report = Report()
    for rows, why in ((incomplete, "lacking a field"), (bad, "with a bad file")):
        if len(rows):
            report.note(
                f'Skipped {counted(len(rows), "sample")} {why}, which attrs["skipped"] lists: '
                f"{some([names[row] for row in rows])}."
            )
    for error in first_error:
        report.messages[-1] += f" {str(error).rpartition('. ')[0]}."
    if len(skipped := np.union1d(incomplete, bad)):
        report.attrs["skipped"] = [names[row] for row in skipped]
    return report


def _common_form(
    forms: Sequence[ArrayForm], index: MemberIndex, members: Rows, field: str
) -> tuple[ArrayForm, Rows | None]:
    """The form that all the arrays have. Or that of their rows, and how many each has."""
    first_with = {form: at for at, form in reversed(list(enumerate(forms)))}
    if len(first_with) == 1:
        return forms[0], None
    # `np.array([])` is how a sample without boxes gets saved, whatever the others' shape and dtype.
    filled = [form for form in first_with if form.shape[:1] != (0,)] or list(first_with)[-1:]
    first, *others = sorted(filled, key=first_with.__getitem__)
    for other in others or ([] if first.shape else [each for each in first_with if each != first]):
        ranks_agree = len(other.shape) == len(first.shape)
        if not (ranks_agree and (other.shape[1:], other.dtype) == (first.shape[1:], first.dtype)):
            a, b = map(printable, index.described(members[[first_with[first], first_with[other]]]))
            raise SourceError(
                f"{a} holds {first.dtype} of shape {first.shape}, but {b} holds {other.dtype} of "
                f"shape {other.shape}. The arrays of {field!r} may differ only in the length of "
                f"their first axis. Save them alike, or keep the files as they are with "
                f"kinds={{{field!r}: 'bytes'}} and decode them in a transform."
            )
    counts = np.fromiter((form.shape[0] for form in forms), np.int64, len(forms))
    return first._replace(shape=first.shape[1:]), counts
