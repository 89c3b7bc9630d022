"""The data-loading libraries, each set up as its documentation advises."""

import io
import os
import tarfile
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from benchmarks.contenders import Contender, Epochs, Format, collate_for, shuffled
from benchmarks.harness import cores
from benchmarks.workloads import BATCH, CROP, Array, Batch, Samples, Workload

# Set before any peer is imported: nothing here needs a network.
os.environ.update(
    HF_HUB_OFFLINE="1",
    HF_HUB_DISABLE_TELEMETRY="1",
    HF_DATASETS_OFFLINE="1",
    HF_DATASETS_DISABLE_PROGRESS_BARS="1",
    LITDATA_DISABLE_VERSION_CHECK="1",
)

# Enough shards for every worker, since these libraries split an epoch by shard.
SHARDS = max(16, 2 * cores())
SHUFFLE_BUFFER = 1000


def crop_and_flip() -> Callable[[Any], Any]:
    """torchvision's augmentation of a Pillow image or a tensor, to a uint8 tensor."""
    from torchvision.transforms import v2

    steps = [v2.RGB(), v2.RandomResizedCrop(CROP), v2.RandomHorizontalFlip(), v2.PILToTensor()]
    augment: Callable[[Any], Any] = v2.Compose(steps)
    return augment


def _batches_of(pairs: Any) -> Epochs:
    return lambda epoch: ({"value": value, "label": label} for value, label in pairs(epoch))


def write_arrow(workload: Workload, folder: Path) -> None:
    import datasets

    samples, value = Samples(workload), datasets.Image()
    if workload.kind == "ragged":
        value = datasets.Array2D((None, *workload.shape), "float32")
    elif len(workload.shape) == 1:
        value = datasets.List(datasets.Value("uint8"), length=workload.shape[0])
    elif workload.kind == "rows":
        value = datasets.Array3D(workload.shape, "uint8")
    features = datasets.Features(value=value, label=datasets.Value("int64"))

    def convert(batch: Batch) -> Batch:
        return {"value": [samples[row][0] for row in batch["label"]]}

    labels = datasets.Dataset.from_dict({"label": np.arange(workload.length)})
    arrow = str(folder / "data.arrow")
    labels.map(convert, batched=True, features=features, cache_file_name=arrow, new_fingerprint="0")


def open_arrow(workload: Workload, folder: Path, workers: int) -> Epochs:
    import datasets

    dataset = datasets.Dataset.from_file(str(folder / "data.arrow"))
    if workload.kind == "jpeg":
        augment = crop_and_flip()
        dataset.set_transform(lambda batch: {**batch, "value": list(map(augment, batch["value"]))})
    elif workload.kind == "ragged":
        dataset.set_format("numpy")
    else:
        # Left to itself, the formatter widens every integer to 64 bits.
        dataset.set_format("numpy", ["value"], output_all_columns=True, dtype=np.uint8)
    return shuffled(dataset, workers, collate_for(workload))


def _litdata_item(samples: Samples, row: int) -> Batch:
    import litdata

    value, label = samples[row]
    wrapped = litdata.Image(bytes=value) if isinstance(value, bytes) else value
    return {"value": wrapped, "label": label}


def write_litdata(workload: Workload, folder: Path) -> None:
    import litdata

    os.environ["DATA_OPTIMIZER_CACHE_FOLDER"] = str(folder / "scratch" / "chunks")
    os.environ["DATA_OPTIMIZER_DATA_CACHE_FOLDER"] = str(folder / "scratch" / "data")
    litdata.optimize(
        partial(_litdata_item, Samples(workload)),
        list(range(workload.length)),
        str(folder / "chunks"),
        chunk_bytes="64MB",
        num_workers=cores(),
        start_method="fork" if hasattr(os, "fork") else None,
        verbose=False,
    )


def open_litdata(workload: Workload, folder: Path, workers: int) -> Epochs:
    import litdata

    transform = None
    if workload.kind == "jpeg":
        augment = crop_and_flip()
        transform = [lambda item: {**item, "value": augment(item["value"])}]
    dataset = litdata.StreamingDataset(str(folder / "chunks"), shuffle=True, transform=transform)
    loader = litdata.StreamingDataLoader(
        dataset,
        batch_size=BATCH,
        num_workers=workers,
        collate_fn=collate_for(workload),
        persistent_workers=workers > 0,
    )
    return lambda epoch: loader


def _member(workload: Workload) -> str:
    return "jpg" if workload.kind == "jpeg" else "npy"


def write_shards(workload: Workload, folder: Path) -> None:
    import webdataset

    samples, pattern = Samples(workload), str(folder / "%04d.tar")
    with webdataset.ShardWriter(pattern, maxcount=len(samples) // SHARDS, verbose=0) as writer:
        for row in range(len(samples)):
            writer.write({"__key__": f"{row:08}", _member(workload): samples[row][0], "cls": row})


def open_shards(workload: Workload, folder: Path, workers: int) -> Epochs:
    import webdataset

    shards = sorted(map(str, folder.glob("*.tar")))
    dataset = webdataset.WebDataset(shards, shardshuffle=len(shards)).shuffle(SHUFFLE_BUFFER)
    dataset = dataset.decode("pil").rename(value=_member(workload), label="cls", keep=False)
    if workload.kind == "jpeg":
        dataset = dataset.map_dict(value=crop_and_flip())
    dataset = dataset.batched(BATCH, collate_for(workload) or torch.utils.data.default_collate)
    loader = webdataset.WebLoader(
        dataset, batch_size=None, num_workers=workers, persistent_workers=workers > 0
    )
    return lambda epoch: loader


def open_timm(workload: Workload, tar: Path, workers: int) -> Epochs:
    from timm.data.dataset import ImageDataset
    from timm.data.transforms_factory import create_transform

    # This is the uint8 pipeline of timm's own loader, which normalizes later on the GPU.
    transform = create_transform(CROP, is_training=True, color_jitter=None, use_prefetcher=True)  # type: ignore[arg-type]
    dataset = ImageDataset(str(tar), transform=transform)  # type: ignore[no-untyped-call]
    return _batches_of(shuffled(dataset, workers))


def write_beton(workload: Workload, folder: Path) -> None:
    from ffcv.fields import IntField, NDArrayField, RGBImageField
    from ffcv.fields.rgb_image import IMAGE_MODES
    from ffcv.writer import DatasetWriter

    class SameBytes(RGBImageField):  # type: ignore[misc]
        """Stores a JPEG as it is, where FFCV's field would decode it and encode it again."""

        def encode(self, destination: Array, jpeg: bytes, malloc: Any) -> None:
            destination["mode"] = IMAGE_MODES["jpg"]
            destination["width"], destination["height"] = Image.open(io.BytesIO(jpeg)).size
            destination["data_ptr"], storage = malloc(len(jpeg))
            storage[:] = np.frombuffer(jpeg, np.uint8)

    is_jpeg = workload.kind == "jpeg"
    value = SameBytes() if is_jpeg else NDArrayField(np.dtype(np.uint8), workload.shape)
    fields = {"value": value, "label": IntField()}
    writer = DatasetWriter(str(folder / "data.beton"), fields, num_workers=cores())
    writer.from_indexed_dataset(Samples(workload))


def open_beton(workload: Workload, folder: Path, workers: int) -> Epochs:
    from ffcv.fields import RGBImageField, decoders
    from ffcv.loader import Loader, OrderOption
    from ffcv.transforms import RandomHorizontalFlip, Squeeze, ToTensor, ToTorchImage

    value = [decoders.NDArrayDecoder(), ToTensor()]
    if workload.kind == "jpeg":
        crop = decoders.RandomResizedCropRGBImageDecoder((CROP, CROP))
        value = [crop, RandomHorizontalFlip(), ToTensor(), ToTorchImage()]
    loader = Loader(
        str(folder / "data.beton"),
        BATCH,
        num_workers=workers,
        os_cache=True,
        order=OrderOption.RANDOM,
        pipelines={"value": value, "label": [decoders.IntDecoder(), ToTensor(), Squeeze(1)]},
        custom_fields={"value": RGBImageField} if workload.kind == "jpeg" else {},
        drop_last=False,
    )
    # FFCV compiles during its first batch. An epoch of two samples moves that into the time to
    # the first batch, and out of the first epoch's rate.
    loader.traversal_order.indices = loader.indices[:2]
    list(loader)
    loader.traversal_order.indices = loader.indices

    def pairs(epoch: int) -> Iterator[Any]:
        batches = iter(loader)
        try:
            yield from batches
        finally:
            batches.close()

    return _batches_of(pairs)


def open_dali(workload: Workload, tar: Path, workers: int) -> Epochs:
    from nvidia.dali import fn, pipeline_def, types

    with tarfile.open(tar) as archive:
        spans = [slice(each.offset_data, each.offset_data + each.size) for each in archive]
    data, random = np.asarray(np.memmap(tar, np.uint8, "r")), np.random.default_rng(0)

    # DALI's own readers have no end of an epoch. They would decode two batches of the next one
    # between timings, and that is a third of these epochs.
    def files() -> Iterator[tuple[list[Array], Array]]:
        for rows in random.permutation(workload.length).reshape(-1, BATCH):
            yield [data[spans[row]] for row in rows], rows

    def steps() -> tuple[Any, Any]:
        jpegs, labels = fn.external_source(files, num_outputs=2, cycle="raise", no_copy=True)
        crops = fn.decoders.image_random_crop(jpegs, device="cpu", adjust_orientation=False)
        flips, bilinear = fn.random.coin_flip(), types.INTERP_LINEAR
        images = fn.resize_crop_mirror(crops, size=[CROP, CROP], interp_type=bilinear, mirror=flips)
        return images, labels

    pipeline = pipeline_def(steps)(batch_size=BATCH, num_threads=workers, device_id=None)
    pipeline.build()

    def rest_of_epoch() -> Iterator[Any]:
        with suppress(StopIteration):
            while True:
                yield pipeline.run()

    def pairs(epoch: int) -> Iterator[Any]:
        pipeline.reset()
        outputs = rest_of_epoch()
        try:
            for images, labels in outputs:
                values = torch.from_dlpack(images.as_tensor()).permute(0, 3, 1, 2)
                yield values, torch.from_dlpack(labels.as_tensor())
        finally:
            # DALI starts no epoch until the one before has ended.
            deque(outputs, maxlen=0)

    return _batches_of(pairs)


PEERS = [
    Contender(
        "datasets", "datasets", open_arrow, Format("datasets", write_arrow), note="no checksums"
    ),
    Contender(
        "litdata",
        "litdata",
        open_litdata,
        Format("litdata", write_litdata),
        note="weaker shuffle (chunks of 64 MB, then rows within a chunk); no checksums",
    ),
    Contender(
        "webdataset",
        "webdataset",
        open_shards,
        Format("webdataset", write_shards),
        note=f"weaker shuffle (shards, then a buffer of {SHUFFLE_BUFFER}); no checksums",
    ),
    Contender("timm", "timm", open_timm, "tar", ["jpeg"], note="no checksums"),
    Contender(
        "ffcv",
        "ffcv",
        open_beton,
        Format("ffcv", write_beton),
        ["rows", "jpeg"],
        workers=[each for each in Contender.workers if each],
        note="reuses its buffers, so a batch that is kept gets overwritten; no checksums; gets the "
        "same JPEG bytes, resizes with OpenCV's INTER_AREA, and leaves channels last in memory",
        fast=True,
    ),
    Contender(
        "dali",
        "nvidia-dali-cuda120",
        open_dali,
        "tar",
        ["jpeg"],
        workers=[cores()],
        note="on the CPU, with a thread for each core; is handed each file in a memory map of the "
        "tar; no checksums; leaves channels last in memory",
        fast=True,
    ),
]
