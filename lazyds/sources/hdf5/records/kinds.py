"""What the axes of each key mean: as the user says, else as the file's tags do, else by shapes.

Shapes are weighed over all the records, since in one of them 5 conformers of 5 atoms say nothing.
"""

from collections.abc import Mapping

import numpy as np

from lazyds.errors import SourceError
from lazyds.model.runs import Rows
from lazyds.sources.hdf5.records.keys import ATOMIC_NUMBERS, UNKNOWN
from lazyds.sources.hdf5.records.options import AxisKind
from lazyds.sources.hdf5.records.survey import RecordSurvey

# As many as a scalar, a vector or a tensor has components.
_COMPONENTS = (1, 3, 6, 9)


def differing(first: Rows, second: Rows) -> Rows:
    """The records in which two sizes are both known, and differ."""
    return np.flatnonzero((first != second) & (first != UNKNOWN) & (second != UNKNOWN))


def agree(first: Rows, second: Rows | None) -> bool:
    """Whether two sizes are equal wherever both are known, and that is somewhere."""
    return second is not None and _share_equal(first, second) == 1


def varies(sizes: Rows) -> bool:
    """Whether a size differs between the records in which it is known."""
    known = sizes[sizes != UNKNOWN]
    return bool(len(known)) and bool(known.min() != known.max())


def _share_equal(first: Rows, second: Rows) -> float:
    both = (first != UNKNOWN) & (second != UNKNOWN)
    return float((first == second)[both].mean()) if both.any() else 0.0


def _merged(sizes: list[Rows]) -> Rows | None:
    """For each record, the first of these sizes that is known."""
    if not sizes:
        return None
    merged = sizes[0]
    for each in sizes[1:]:
        merged = np.where(merged == UNKNOWN, each, merged)
    return merged


class Axes:
    """How many conformers and atoms each record has, and from those the kind of any key.

    Attributes:
        sizes: For each key whose number of axes is steady, the size of each axis in each record.
        numbers: The key that holds the atomic numbers, if one does.
        conformers: `None` if the records have no conformer axis.
        atoms: `None` if nothing says how many there are.
    """

    def __init__(
        self,
        survey: RecordSurvey,
        paths: Mapping[str, str],
        declared_kinds: Mapping[str, AxisKind],
        label: str,
    ) -> None:
        self.survey, self.label = survey, label
        found = {path: key.sizes(len(survey)) for path, key in survey.keys.items() if key.forms}
        self.sizes = {path: sizes for path, sizes in found.items() if sizes is not None}
        tagged = {path: key.tag for path, key in survey.keys.items() if key.tag}
        self.known = {
            path: kind for path, kind in (tagged | dict(declared_kinds)).items() if path in found
        }
        self.numbers = self._find_numbers(paths)
        self.atoms = self._sizes_of({AxisKind.RECORD_ATOM: 0, AxisKind.ATOM: 1, AxisKind.PAIR: 1})
        whole = all(
            path in declared_kinds and not declared_kinds[path].has_conformers
            for path in paths.values()
        )
        self.conformers = None if whole else self._count_conformers()

    def _find_numbers(self, paths: Mapping[str, str]) -> str | None:
        tagged = [p for p, key in self.survey.keys.items() if key.property_type == "atomic_numbers"]
        for path in (*(paths.get(name, name) for name in ATOMIC_NUMBERS), *tagged):
            sizes = self.sizes.get(path)
            if sizes is not None and sizes.shape[1] in (1, 2):
                # ANI-2x groups molecules by size, and gives each conformer its own elements.
                by_conformer = sizes.shape[1] == 2 and sizes[:, 1].max() > 1
                kind = self.known.pop(path, AxisKind.ATOM if by_conformer else AxisKind.RECORD_ATOM)
                # First, so that it is the one that others are found to differ from.
                self.known = {path: kind, **self.known}
                return path
        return None

    def _sizes_of(self, axis_by_kind: Mapping[AxisKind, int]) -> Rows | None:
        return _merged(
            [
                self.sizes[path][:, axis_by_kind[kind]]
                for path, kind in self.known.items()
                if kind in axis_by_kind
                and path in self.sizes
                and self.sizes[path].shape[1] > axis_by_kind[kind]
            ]
        )

    def _count_conformers(self) -> Rows | None:
        declared = np.array(self.survey.counts, np.int64)
        stated = self._sizes_of({kind: 0 for kind in AxisKind if kind.has_conformers})
        counts = [each for each in (declared, stated) if each is not None and each.max() >= 0]
        arrays = {p: s for p, s in self.sizes.items() if p not in self.known and s.shape[1]}
        if counts:
            # Untagged keys fill in for records in which no other says.
            firsts = [sizes[:, 0] for sizes in arrays.values() if agree(sizes[:, 0], counts[0])]
            return _merged([*counts, *firsts])
        if self.atoms is not None:
            geometries = [
                sizes[:, 0]
                for sizes in arrays.values()
                if sizes.shape[1] > 2 and _share_equal(sizes[:, 1], self.atoms) > 0.5
            ]
            if geometries:
                return _merged(geometries)
            by_atom = [path for path, sizes in arrays.items() if agree(sizes[:, 0], self.atoms)]
            if any(arrays[path][:, 1:].max(axis=0).tolist() == [3] for path in by_atom):
                # The only geometry is (A, 3), so each record is one conformer.
                return None
            arrays = {path: sizes for path, sizes in arrays.items() if path not in by_atom}
        return self._shared_axis({path: sizes[:, 0] for path, sizes in arrays.items()})

    def _shared_axis(self, firsts: dict[str, Rows]) -> Rows | None:
        """The first axis that several keys share, as those of an episode share its steps."""
        teams: list[list[str]] = []
        for path, sizes in firsts.items():
            team = next((each for each in teams if agree(firsts[each[0]], sizes)), None)
            if team is None:
                teams.append(team := [])
            team.append(path)
        varying = [team for team in teams if any(varies(firsts[path]) for path in team)]
        shared = [team for team in varying or teams if len(team) > 1 and firsts[team[0]].max() > 1]
        if len(shared) == 1 and varying:
            return _merged([firsts[path] for path in shared[0]])
        if not shared and len(varying) < 2:
            return None
        rivals = shared or varying
        raise SourceError(
            f"The shapes in {self.label} do not say whether the first axis of "
            f"{' or of '.join(map(str, rivals))} counts samples, such as conformers or steps. "
            f"If it does, pass kinds={{{rivals[0][0]!r}: 'per_system'}}. For one sample per "
            "record, pass kinds='per_record'."
        )

    def kind(self, path: str, name: str) -> AxisKind:
        """The kind of a key that has `sizes`. `name` is for messages."""
        sizes = self.sizes[path]
        if path in self.known:
            return self.known[path]
        if not sizes.shape[1]:
            return AxisKind.RECORD
        first, conformers = sizes[:, 0], self.conformers
        by_atom = agree(first, self.atoms)
        if agree(first, conformers):
            kind = self._conformer_kind(path, name)
            if by_atom and first.max() > 1:
                raise self._ambiguous(path, name, kind, AxisKind.RECORD_ATOM)
            return kind
        if by_atom:
            if self._could_be_components(first, sizes.shape[1] == 1):
                raise self._ambiguous(path, name, AxisKind.RECORD_ATOM, AxisKind.RECORD)
            return AxisKind.RECORD_ATOM
        if conformers is not None and (
            varies(first) or (first.max() > 1 and _share_equal(first, conformers) > 0.5)
        ):
            # Most likely one record is faulty. To repeat the key for each sample would hide that.
            for record in differing(first, conformers)[:1]:
                raise self.misfit(path, name, record, f"{conformers[record]} conformers or steps")
        return AxisKind.RECORD

    def _conformer_kind(self, path: str, name: str) -> AxisKind:
        sizes, atoms = self.sizes[path], self.atoms
        if atoms is None or sizes.shape[1] < 2:
            return AxisKind.SYSTEM
        second = sizes[:, 1]
        if not agree(second, atoms):
            if varies(second) and _share_equal(second, atoms) > 0.5:
                record = differing(second, atoms)[0]
                raise self.misfit(path, name, record, f"{atoms[record]} atoms")
            return AxisKind.SYSTEM
        if self._could_be_components(second, sizes.shape[1] == 2):
            raise self._ambiguous(path, name, AxisKind.ATOM, AxisKind.SYSTEM)
        return AxisKind.PAIR if sizes.shape[1] > 2 and agree(sizes[:, 2], atoms) else AxisKind.ATOM

    @staticmethod
    def _could_be_components(sizes: Rows, is_last_axis: bool) -> bool:
        """Whether an axis may match the atoms by chance, as a dipole's does in a file of water."""
        return not varies(sizes) and sizes.max() in (_COMPONENTS if is_last_axis else (1, 3))

    def _ambiguous(self, path: str, name: str, *kinds: AxisKind) -> SourceError:
        record = int(self.sizes[path][:, 0].argmax())
        return SourceError(
            f"The kind of {name!r} is ambiguous: its shape, {self.shape(path, record)} in "
            f"{self.survey.where(record)}, fits {' and '.join(kinds)} in every record. Say which, "
            f"as in kinds={{{name!r}: {kinds[0].value!r}}}."
        )

    def misfit(self, path: str, name: str, record: int, has: str) -> SourceError:
        """The error for a key whose shape does not go with what its record has."""
        return SourceError(
            f"{name!r} has shape {self.shape(path, record)} in {self.survey.where(record)}, which "
            f"has {has}. Mend the record, leave the key out with keys=, or say what its axes "
            f"mean, as in kinds={{{name!r}: 'per_record'}}."
        )

    def shape(self, path: str, record: int) -> tuple[int, ...]:
        """The shape of a key in one record, without the bytes of an image."""
        key = self.survey.keys[path]
        shape: tuple[int, ...] = key.forms[key.by_record(len(self.survey)).form[record]].shape
        return shape[:-1] if key.is_image and shape != (0,) else shape
