"""modelforge's rules for choosing samples, as a source."""

import os
from dataclasses import dataclass, replace
from typing import Any

import xarray as xr

import lazyds
from lazyds.errors import ChecksumError
from lazyds.fetch.workspace import Workspace
from lazyds.model.table import Table
from lazyds.recipes.modelforge.catalog import read_version
from lazyds.recipes.modelforge.units import TARGETS, converted
from lazyds.source_protocol import Identity
from lazyds.sources.hdf5.records.options import Elements
from lazyds.sources.hdf5.records.source import Records
from lazyds.sources.variable_names import Keys
from lazyds.storage.urls import PathLike, as_location


@dataclass(frozen=True)
class Modelforge:
    """Records in modelforge's target units.

    Attributes:
        copies: The same records in files that may be on this machine already, best first. They
            are no part of the identity, so the cache is still found once they are deleted.
    """

    name: str
    records: Records
    copies: tuple[Records, ...] = ()

    def identify(self, workspace: Workspace) -> Identity:
        """Say what would be read, without reading any data."""
        identity = self.records.identify(workspace)
        return replace(identity, name=self.name, options={**identity.options, "units": TARGETS})

    def read(self, workspace: Workspace) -> Table:
        """Give the samples lazily."""
        table = self._stored(workspace)
        fields = {
            name: converted(field, f"{name!r} in {self.name}")
            for name, field in table.fields.items()
        }
        return replace(table, fields=fields)

    def _stored(self, workspace: Workspace) -> Table:
        for copy in self.copies:
            if os.path.isfile(str(copy.path)):
                try:
                    return copy.read(workspace)
                except ChecksumError:
                    # Such as a download that was cut short. The next link of the chain stands in.
                    continue
        return self.records.read(workspace)


def source(
    yaml: PathLike,
    properties: Keys,
    *,
    version: str = "latest",
    elements: Elements = None,
    data_dir: PathLike | None = None,
) -> Modelforge:
    """The source for one version of a dataset. This reads the YAML file, and nothing else.

    As in modelforge, records that lack a property and conformers with a NaN are left out, and
    values are converted to its target units.

    Args:
        yaml: The path of the dataset's YAML file.
        properties: The properties of interest: names, or a mapping from new name to name.
        version: A version in the file, `"latest"` or `"latest_test"`.
        elements: The element filter, as `Records` takes it.
        data_dir: modelforge's `dataset_cache_dir`. Files in it that have the listed checksums
            save a download. It is only read.

    Examples:
        >>> from lazyds.recipes import modelforge
        >>> with open("acid.yaml", "w") as file:
        ...     print("v1: {local_dataset: {hdf5_data_file: {file_name: acid.h5}}}", file=file)
        >>> modelforge.source("acid.yaml", ["atomic_numbers", "positions"], version="v1").name
        'modelforge-v1'
    """
    listed = read_version(yaml, version)
    hdf5, archive = listed.hdf5, listed.archive
    local = Records(
        hdf5.name,
        keys=properties,
        checksum=hdf5.checksum,
        on_missing="skip",
        on_nan="skip",
        elements=elements,
    )
    if listed.url is None or archive is None:
        return Modelforge(listed.name, local)
    remote = replace(
        local, path=listed.url, checksum=archive.checksum, unpacked_checksum=hdf5.checksum
    )
    copies = [
        replace(records, path=os.path.join(as_location(data_dir), os.path.basename(file.name)))
        for records, file in ((local, hdf5), (remote, archive))
        if data_dir is not None and file.checksum
    ]
    return Modelforge(listed.name, remote, tuple(copies))


def materialize(
    yaml: PathLike,
    properties: Keys,
    *,
    version: str = "latest",
    elements: Elements = None,
    data_dir: PathLike | None = None,
    **options: Any,
) -> xr.Dataset:
    """Find or build the cache of `source(...)`. `options` are those of `lazyds.materialize`.

    Examples:
        >>> import h5py, numpy as np
        >>> from lazyds.recipes import modelforge
        >>> with h5py.File("acid.h5", "w") as file:
        ...     file["HCl/atomic_numbers"], file["HCl/positions"] = [1, 17], np.ones((5, 2, 3))
        ...     file["HCl/positions"].attrs["u"] = "angstrom"
        >>> with open("acid.yaml", "w") as file:
        ...     print("v1: {local_dataset: {hdf5_data_file: {file_name: acid.h5}}}", file=file)
        >>> ds = modelforge.materialize("acid.yaml", ["positions"], version="v1")
        >>> ds.sizes["sample"], ds.positions.attrs["units"]
        (5, 'nanometer')
    """
    data_dir = None if options.get("force_download") else data_dir
    described = source(yaml, properties, version=version, elements=elements, data_dir=data_dir)
    cached: xr.Dataset = lazyds.materialize(described, **options)
    return cached
