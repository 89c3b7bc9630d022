"""The names by which keys know lazyds's own functions, classes and fields.

Caches and saved stream states are found by hashes of these names, so a released one never changes.
When you move or rename something that a key can reach, change only the left side of its line.
"""

import dataclasses
from typing import Any

# Today's module or definition, and its released name. Any more words are a dataclass's fields.
RELEASED = {
    "lazyds.convert.blocks.read_block": "lazyds.model.blocks.read_block",
    "lazyds.convert.graphs._same": "lazyds.model.graphs._same",
    "lazyds.api.map_batches._Mapper": "lazyds.mapping._Mapper "
    "function setup names ragged images decode batch_size",
    "lazyds.sources.images.survey.DecodeOptions": "lazyds.sources.images.survey.Decoding "
    "mode exif_orientation skip max_side quality",
    "lazyds.sources.hdf5.records.options.RecordOptions": "lazyds.sources.records.options.Options "
    "keys group kinds on_missing on_nan elements",
    "lazyds.sources.hdf5.arrays.source.HDF5": "lazyds.sources.hdf5.source.HDF5 "
    "path keys group checksum unpacked_checksum",
    "lazyds.sources.hdf5.records.source.Records": "lazyds.sources.records.source.Records "
    "path keys group checksum unpacked_checksum kinds on_missing on_nan elements",
    "lazyds.source_protocol.Identity": "lazyds.model.source.Identity name files keys options",
    "lazyds.source_protocol": "lazyds.model.source",
    "lazyds.torch.augment.steps": "lazyds.torch.augment",
    "lazyds.fetch.workspace.Workspace": "lazyds.files.workspace.Workspace",
    "lazyds.api.open": "lazyds.opening",
    "lazyds.api.materialize": "lazyds.materializing",
    "lazyds.api.verify": "lazyds.verifying",
    "lazyds.api.map_batches": "lazyds.mapping",
    "lazyds.api.show": "lazyds.showing",
    "lazyds.api.to_hdf5": "lazyds.export.hdf5",
    "lazyds.api.sample": "lazyds.model.batches",
    "lazyds.api.select": "lazyds.model.selection",
    "lazyds.api.split": "lazyds.model.splitting",
    "lazyds.api.concat": "lazyds.model.joining",
    "lazyds.api.moments": "lazyds.statistics.computing",
    "lazyds.api.channel_stats": "lazyds.statistics.channels",
    "lazyds.api.frechet_distance": "lazyds.statistics.results",
    "lazyds.torch.map_dataset.MapDataset": "lazyds.torch.mapstyle.MapDataset",
    "lazyds.torch.stream.dataset.StreamDataset": "lazyds.torch.stream.StreamDataset",
    "lazyds.torch.stream.weights.balanced_weights": "lazyds.torch.sampling.balanced_weights",
}


def released_name(module: str, name: str) -> tuple[str, str]:
    """The module and the name that stand for a function or a class in keys."""
    if entry := RELEASED.get(f"{module}.{name}"):
        module, _, name = entry.split()[0].rpartition(".")
        return module, name
    return RELEASED.get(module, module), name


def released_fields(instance: Any) -> dict[str, Any]:
    """A listed dataclass's values by their released names. A later field counts once it is set."""
    kind = type(instance)
    if not (names := RELEASED.get(f"{kind.__module__}.{kind.__qualname__}", "").split()[1:]):
        return {}
    fields = dataclasses.fields(instance)
    found = {name: getattr(instance, each.name) for name, each in zip(names, fields, strict=False)}
    later = ((each, getattr(instance, each.name)) for each in fields[len(names) :])
    return found | {each.name: value for each, value in later if value != each.default}
