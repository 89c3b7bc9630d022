"""Tables with more variables, whose values are in memory."""

from collections.abc import Mapping

from lazyds.convert.alignment import IDENTIFIERS
from lazyds.digests import digest_arrays, digest_json
from lazyds.errors import DatasetError
from lazyds.model.arrays import MemoryColumn
from lazyds.model.batches import Values, companion_names
from lazyds.model.column import ContentRoot
from lazyds.model.provenance import BESIDE, KnownRoot, Provenance, roots_of
from lazyds.model.runs import offsets_of
from lazyds.model.table import SAMPLE, Field, Ragged, Table, ragged_names


def with_variables(
    table: Table, variables: Mapping[str, Values], samples: Table | None = None
) -> Table:
    """The table and some new variables, each of which keys know by its values.

    The arrays must be the caller's own, since they are hashed only once.

    Args:
        samples: The table whose samples the values are for, if it is another.
    """
    fields, ragged = dict(table.fields), dict(table.ragged)
    taken, identifier = _names_in(table), _identifier(table if samples is None else samples)
    for name, values in variables.items():
        new = _table_of(name, values)
        if identifier is not None:
            # So that it is noticed if xarray later moves the samples away from these counts.
            for runs in new.ragged.values():
                runs.count.provenance = (BESIDE, identifier, runs.count.provenance)
        for clash in sorted((names := _names_in(new)) & taken):
            raise DatasetError(
                f"The new variable {name!r} needs the name {clash!r}, which is taken. Rename one "
                "of the two, drop the old one with ds.drop_vars, or leave the new one out."
            )
        taken |= names
        fields |= new.fields
        ragged |= new.ragged
    return Table(fields, ragged, table.attrs)


def _identifier(table: Table) -> "Provenance | None":
    """Where the names of the samples come from, if that is a source or a cache."""
    for name in IDENTIFIERS:
        if (field := table.fields.get(name)) and field.dims == (SAMPLE,):
            provenance = field.column.provenance
            if not any(isinstance(root, ContentRoot) for root in roots_of(provenance)):
                return provenance
    return None


def _table_of(name: str, values: Values) -> Table:
    array, counts = values
    dims = (f"{name}_value", *(f"{name}_dim{axis}" for axis in range(1, array.ndim)))
    if counts is None:
        table = Table({name: Field((SAMPLE, *dims[1:]), MemoryColumn(array))})
    else:
        runs = Ragged(MemoryColumn(offsets_of(counts)[:-1]), MemoryColumn(counts))
        table = Table({name: Field(dims, MemoryColumn(array))}, {dims[0]: runs})
    digest = digest_json([digest_arrays([each]) for each in values if each is not None])
    return table.rooted(KnownRoot(digest, digest))


def _names_in(table: Table) -> set[str]:
    """The names that its variables take up, in a dataset or in a batch."""
    names = {*table.fields, *table.sizes} - {SAMPLE}
    names.update(name for dim in table.ragged for name in ragged_names(dim))
    for name in filter(table.ragged_dim, table.fields):
        names.update(companion_names(name))
    return names
