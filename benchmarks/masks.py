"""Random 224-pixel crops of JPEGs with their PNG masks, against torchvision's v2 transforms."""

import io
import itertools
import tarfile
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageFilter
from torch.utils.data import DataLoader, Dataset
from torchvision import tv_tensors
from torchvision.io import ImageReadMode, decode_image
from torchvision.transforms import v2

import lazyds
from benchmarks import harness
from benchmarks.harness import Target, number
from lazyds.torch import Flip, MapDataset, RandomResizedCrop, StreamDataset

SIZE, BATCH, GOAL = 224, 64, 1.5
# A mask's id says how bright its blurred photograph is there, so a batch can be checked by itself.
IDS = np.array([0, 3, 15, 255], np.uint8)


def mask_of(photo: bytes, is_grey: bool) -> bytes:
    """A PNG of a few regions: with a palette, as in Pascal VOC, or grey, as in Cityscapes."""
    grey = Image.open(io.BytesIO(photo)).convert("L").filter(ImageFilter.BoxBlur(12))
    mask = Image.fromarray(IDS[np.asarray(grey) // 64])
    if not is_grey:
        mask.putpalette(np.random.default_rng(0).bytes(768))
    mask.save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def pairs(photos: Sequence[bytes], count: int, is_grey: bool) -> Iterator[tuple[str, bytes]]:
    both = [(photo, mask_of(photo, is_grey)) for photo in photos[:count]]
    for row, (photo, mask) in zip(range(count), itertools.cycle(both)):
        yield f"images/{row:06}.jpg", photo
        yield f"masks/{row:06}.png", mask


class Pairs(Dataset[Any]):
    """The dataset that torchvision's guide has users write, on extracted files."""

    def __init__(self, folder: Path, reader: str) -> None:
        self.files = list(
            zip(*(sorted(folder.glob(f"{n}/*")) for n in ("images", "masks")), strict=True)
        )
        self.reader = reader
        self.transform = v2.Compose(
            [v2.RandomResizedCrop(SIZE), v2.RandomHorizontalFlip(), v2.ToImage(), v2.ToPureTensor()]
        )

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, row: int) -> Any:
        photo, mask = self.files[row]
        if self.reader == "decode_image":
            image = tv_tensors.Image(decode_image(photo, ImageReadMode.RGB))
            ids = tv_tensors.Mask(decode_image(mask))
        else:
            image, ids = Image.open(photo).convert("RGB"), tv_tensors.Mask(Image.open(mask))
        image, ids = self.transform(image, ids)
        return {"image": image, "mask": ids[0]}


def check(batches: Iterable[Any], count: int) -> None:
    """Every sample comes, with unblended ids that lie where its image says they should."""
    seen, agreeing = 0, 0.0
    for batch in batches:
        image, mask = batch["image"].numpy(), batch["mask"].numpy()
        assert image.shape[1:] == (3, SIZE, SIZE) and mask.shape[1:] == (SIZE, SIZE)
        image, mask = image[..., ::8, ::8], mask[..., ::8, ::8]
        assert np.isin(mask, IDS).all()
        grey = np.einsum("ncyx,c->nyx", image, [0.299, 0.587, 0.114])
        agreeing += (IDS[grey.astype(int) // 64] == mask).mean((1, 2)).sum()
        seen += len(mask)
    # The photographs give 0.75, and 0.46 against mirrored masks.
    assert seen == count and agreeing / count > 0.68, (seen, agreeing / count)


def epochs(stream: StreamDataset) -> Iterator[Any]:
    stream.set_epoch(stream.epoch + 1)
    return iter(stream)


def rate(batches: Callable[[], Iterable[Any]], count: int) -> float:
    return count / harness.seconds(lambda: sum(1 for _ in batches()))


def main() -> None:
    parser = harness.arguments(__doc__)
    parser.add_argument("--grey", action="store_true", help="masks without a palette")
    args = parser.parse_args()
    count, rounds = (64, 1) if args.quick else (1_024, args.rounds)
    torch.manual_seed(0)
    with harness.data_folder(args.data) as data, tempfile.TemporaryDirectory(dir=data) as scratch:
        members = pairs(harness.photographs(args.photos), count, args.grey)
        path, folder = (
            harness.write_tar(data / f"masks-{count}{'-grey' * args.grey}.tar", members),
            Path(scratch),
        )
        with tarfile.open(path) as tar:
            tar.extractall(folder, filter="data")
        fields = {"image": "images/*.jpg", "mask": "masks/*.png"}
        source = lazyds.Samples(path, fields, kinds={"mask": "mask"})
        ds = lazyds.open(source, cache_dir=folder / "cache")
        cached = lazyds.materialize(source, cache_dir=folder / "cache")
        ours: dict[str, Any] = {"keys": list(fields), "augment": [RandomResizedCrop(SIZE), Flip()]}
        loader = partial(
            DataLoader,
            batch_size=BATCH,
            shuffle=True,
            num_workers=harness.cores(),
            persistent_workers=True,
        )
        peers = {
            f"torchvision v2, {reader}": loader(Pairs(folder, reader)).__iter__
            for reader in ("decode_image", "Pillow")
        }
        readers: dict[str, Callable[[], Iterable[Any]]] = {
            "StreamDataset, a cache": partial(epochs, StreamDataset(cached, BATCH, **ours)),
            "StreamDataset, the tar": partial(epochs, StreamDataset(ds, BATCH, **ours)),
            "MapDataset, a cache": loader(MapDataset(cached, **ours)).__iter__,
            **peers,
        }
        for batches in readers.values():
            check(batches(), count)
        rates = harness.in_turn(
            {n: partial(rate, each, count) for n, each in readers.items()}, rounds
        )
    best = max(rates[name].median for name in peers)
    rows = [[name, each, number(each.median / best)] for name, each in rates.items()]
    harness.print_table("Images with masks", ["reader", "samples/s", "ratio"], rows)
    harness.print_targets(
        Target(f"{name}, times the faster torchvision", each.median / best, GOAL)
        for name, each in rates.items()
        if name not in peers
    )


if __name__ == "__main__":
    main()
