"""Which files of an index make up each sample."""

from array import array
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from lazyds.errors import SourceError
from lazyds.model.runs import Rows
from lazyds.progress import printable, progress
from lazyds.sources.archives.members import MemberIndex
from lazyds.sources.archives.report import Report
from lazyds.sources.archives.sorting import sort_key
from lazyds.sources.archives.tar import member_text
from lazyds.sources.samples.patterns import FieldPatterns, suffix_of
from lazyds.sources.wording import counted, some

_BATCH = 65536


@dataclass
class Groups:
    """Samples in natural order.

    Attributes:
        members: For each sample and field, the file's number in the index, or -1.
        examples: For each field, one file for each suffix that its files have.
    """

    names: list[str]
    members: Rows
    examples: list[dict[str, str]]


def group_members(index: MemberIndex, patterns: FieldPatterns) -> Groups:
    """Files of one name are a sample. Where shards reuse names, each shard's name is put first."""
    groups = _grouped(index, patterns, by_archive=False)
    if isinstance(groups, tuple) and len(set(index["scopes"][list(groups)].tolist())) > 1:
        groups = _grouped(index, patterns, by_archive=True)
    if isinstance(groups, tuple):
        raise SourceError(
            f"Two files in {index.facts['label']} are the same field of one sample: "
            f"{some(index.names(np.array(groups)))}. Remove one. If a later copy in an archive "
            "replaces an earlier one, extract it and name the folder."
        )
    for (name, pattern), examples in zip(patterns.fields.items(), groups.examples, strict=True):
        if not examples:
            raise _unmatched(index, name, pattern)
    return groups


def _grouped(
    index: MemberIndex, patterns: FieldPatterns, *, by_archive: bool
) -> Groups | tuple[int, int]:
    """The samples, or else two files that claim one place."""
    width = len(patterns.fields)
    examples: list[dict[str, str]] = [{} for _ in range(width)]
    rows: dict[str, int] = {}
    members, vacant = array("q"), array("q", [-1] * width)
    for member, (prefix, path) in enumerate(_paths(index)):
        if found := patterns.match(prefix, path):
            number, name = found
            row = rows.setdefault(prefix + name if by_archive else name, len(rows))
            slot = row * width + number
            if slot >= len(members):
                members += vacant
            if members[slot] >= 0:
                return members[slot], member
            members[slot] = member
            examples[number].setdefault(suffix_of(path[-16:]), path)
    # The first sort settles names that differ only in case or in leading zeros.
    names = sorted(sorted(rows), key=sort_key)
    order = np.fromiter(map(rows.__getitem__, names), np.int64, len(names))
    return Groups(names, np.asarray(members, np.int64).reshape(len(rows), width)[order], examples)


def _paths(index: MemberIndex) -> Iterator[tuple[str, str]]:
    """Each file's archives, and its path inside the innermost."""
    prefixes, count = [scope[1] for scope in index.facts["scopes"]], len(index["sizes"])
    with progress("Pairing", count, unit=" files") as advance:
        for start in range(0, count, _BATCH):
            members = np.arange(start, min(start + _BATCH, count))
            scopes = index["scopes"][members].tolist()
            for scope, name in zip(scopes, index.inner_names(members), strict=True):
                yield prefixes[scope], member_text(name)
            advance(len(members))


def _unmatched(index: MemberIndex, name: str, pattern: str) -> SourceError:
    count = len(index["sizes"])
    spread = np.unique(np.linspace(0, count - 1, min(count, 6)).astype(np.int64))
    others = [each for each in index.facts["other_files"] if "__MACOSX/" not in each]
    shown = [*index.names(spread), *others]
    listed = ", ".join(f"'{printable(each[:200])}'" for each in shown)
    return SourceError(
        " ".join(
            [
                f"No file in {index.facts['label']} is left for {name!r} by its pattern "
                f"{pattern!r}. It holds {f'files such as {listed}' if shown else 'no files'}.",
                *Report(**index.facts["report"]).sentences(),
                "Give a pattern that fits a whole path inside the folder or the archive, with * as "
                "its only wildcard. A file that fits two goes to the one with more literal text.",
            ]
        )
    )


def incomplete_rows(
    index: MemberIndex, groups: Groups, patterns: FieldPatterns, *, skip: bool
) -> Rows:
    """The samples that lack a field. They are an error unless `skip`, and then if all do."""
    lacking = groups.members < 0
    rows = np.flatnonzero(lacking.any(axis=1))
    none_whole = len(rows) == len(lacking)
    if not len(rows) or (skip and not none_whole):
        return rows
    fields = list(patterns.fields.items())
    absent = int(lacking[rows[0]].argmax())
    (name, pattern), first = fields[absent], groups.members[rows[0]]
    without, having = np.flatnonzero(lacking[:, absent]), np.flatnonzero(~lacking[:, absent])
    remedy = (
        f"No sample has every field: those with {name!r} are named "
        f"{some([groups.names[row] for row in having])}. Write the patterns so that their * parts "
        "are equal for the files of one sample."
        if none_whole
        else 'Add the files, or leave those samples out with on_missing="skip".'
    )
    raise SourceError(
        f"{index.facts['label']} has {counted(len(without), 'sample')} without a file for "
        f"{name!r} ({pattern!r}): {some([groups.names[row] for row in without])}. The first has "
        f"only {some(index.names(first[first >= 0]))}. {remedy}"
    )
