"""Running a feature extractor, and the default one: Inception v3 as BigGAN uses it."""

import copy
import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from lazyds.errors import DatasetError, SourceError
from lazyds.imaging.pictures import Picture, as_rgb
from lazyds.storage.local import LocalFile
from lazyds.storage.urls import PathLike, as_location
from lazyds.torch.augment.steps import Normalize

Network: TypeAlias = Callable[[torch.Tensor], Any]


class Inception(nn.Module):
    """torchvision's Inception v3 without its input transform, giving features and logits.

    Args:
        weights: A file with its state dict. The default is torchvision's download.
    """

    def __init__(self, weights: PathLike | None = None) -> None:
        super().__init__()
        try:
            from torchvision.models import Inception3, Inception_V3_Weights
        except ModuleNotFoundError as error:
            raise ImportError(
                "Inception needs torchvision: install lazyds's 'moments' extra."
            ) from error
        # On the meta device nothing is initialized, so the user's random state stays as it is.
        with torch.device("meta"):
            model = Inception3(aux_logits=False, init_weights=False)
        pretrained = Inception_V3_Weights.IMAGENET1K_V1
        state = _downloaded(pretrained) if weights is None else _read(weights)
        try:
            used = {name: each for name, each in state.items() if not name.startswith("AuxLogits")}
            model.load_state_dict(used, assign=True)
        except (AttributeError, RuntimeError) as error:
            raise SourceError(
                f"{weights} does not hold the state dict of torchvision's Inception v3. Save that "
                "with torch.save(model.state_dict(), path), or pass another model as network=."
            ) from error
        # Its layers are declared in the order in which they run, ending in pooling, dropout and fc.
        self.body, self.fc = nn.Sequential(*list(model.children())[:-3]), model.fc
        self.float()

    def forward(self, images: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        images = nn.functional.interpolate(images, (299, 299), mode="bilinear", align_corners=True)
        features = self.body(images).mean(dim=(2, 3))
        return features, self.fc(features)


def _downloaded(weights: Any) -> Any:
    try:
        return weights.get_state_dict(check_hash=True, map_location="cpu", weights_only=True)
    except (OSError, RuntimeError) as error:
        raise SourceError(
            f"Cannot get Inception's weights ({error}). Download {weights.url} on another "
            "machine, and pass that file as weights=."
        ) from error


def _read(path: PathLike) -> Any:
    file = LocalFile.at(as_location(path))
    try:
        return torch.load(file.path, map_location="cpu", weights_only=True)
    except Exception as error:
        # torch's reader raises whatever a damaged file happens to trip.
        raise SourceError(
            f"Cannot load {file.label}: it is damaged, or holds more than tensors, and lazyds "
            "runs no code from a file. Save it with torch.save(model.state_dict(), path)."
        ) from error


@dataclass(frozen=True)
class Extractor:
    """A network that is ready to run, and how its input is made."""

    network: Network
    scaling: Normalize
    device: torch.device
    dtype: torch.dtype

    def __call__(self, pictures: Sequence[Picture]) -> tuple[NDArray[Any], NDArray[Any] | None]:
        """The features and any logits of some images, with a row for each."""
        batches = itertools.groupby(pictures, lambda picture: picture.shape)
        outputs = [self._run(list(batch)) for _, batch in batches]
        if len({tuple(each.shape[1] for each in output) for output in outputs}) > 1:
            raise different_widths()
        features, *logits = map(np.concatenate, zip(*outputs, strict=True))
        return features, logits[0] if logits else None

    def _run(self, pictures: list[Picture]) -> list[NDArray[Any]]:
        mean, std = (
            torch.tensor(each, dtype=torch.float32, device=self.device).reshape(-1, 1, 1)
            for each in (self.scaling.mean, self.scaling.std)
        )
        if max(len(mean), len(std)) == 3:
            pictures = list(map(as_rgb, pictures))
        channels = pictures[0].shape[2]
        if max(len(mean), len(std)) not in (1, channels):
            raise DatasetError(
                f"mean and std do not fit images with {channels} channels. Give one value, or one "
                "for each channel."
            )
        batch = torch.from_numpy(np.stack([each.transpose(2, 0, 1) for each in pictures]))
        with torch.no_grad():
            images = (batch.to(self.device).contiguous().float() / 255 - mean) / std
            output = self.network(images.to(self.dtype))
        parts = output if isinstance(output, tuple | list) else [output]
        shapes = [tuple(each.shape) if hasattr(each, "shape") else type(each) for each in parts]
        fit = all(isinstance(s, tuple) and len(s) == 2 and s[0] == len(batch) for s in shapes)
        if not (fit and len(parts) in (1, 2)):
            raise DatasetError(
                f"The network gave {shapes} for {len(batch)} images. It must return features, or "
                "(features, logits), each a matrix with one row for each image."
            )
        return [torch.as_tensor(each).cpu().double().numpy().copy() for each in parts]


def different_widths() -> DatasetError:
    """The error for a network whose number of features follows the size of the image."""
    return DatasetError(
        "The network gives different numbers of features for different images. Pass size=, so "
        "that all images have one size."
    )


@contextmanager
def extracting(
    network: Network, scaling: Normalize, device: str | torch.device | None
) -> Iterator[Extractor]:
    """Make a network ready. The user's own module keeps its device and gets its mode back."""
    modules = list(network.modules()) if isinstance(network, nn.Module) else []
    weight = next(network.parameters(), None) if isinstance(network, nn.Module) else None
    home = torch.device("cpu") if weight is None else weight.device
    place = home if device is None else torch.device(device)
    if place.type == "cuda" and not torch.cuda.is_available():
        raise ValueError(f"device is {device!r}, but torch finds no CUDA device. Pass 'cpu'.")
    dtype = weight.dtype if weight is not None and weight.is_floating_point() else torch.float32
    modes = [module.training for module in modules]
    try:
        if isinstance(network, nn.Module):
            network = (network if place == home else copy.deepcopy(network).to(place)).eval()
        with _full_precision(place):
            yield Extractor(network, scaling, place, dtype)
    finally:
        for module, mode in zip(modules, modes, strict=True):
            module.train(mode)


@contextmanager
def _full_precision(device: torch.device) -> Iterator[None]:
    """Turn off TF32, bfloat16 shortcuts and autocast, so that all devices give one result."""
    backends: Any = torch.backends
    cudnn, onednn = backends.cudnn, backends.mkldnn
    kinds = backends.cuda.matmul, cudnn.conv, cudnn.rnn, onednn.matmul, onednn.conv, onednn.rnn
    with ExitStack() as undo:
        for kind in kinds:
            undo.callback(setattr, kind, "fp32_precision", kind.fp32_precision)
        # torch has older switches too, and raises when one is read that disagrees with the newer.
        with suppress(RuntimeError):
            undo.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
            torch.set_float32_matmul_precision("highest")
        with suppress(RuntimeError):
            undo.callback(setattr, cudnn, "allow_tf32", cudnn.allow_tf32)
            cudnn.allow_tf32 = False
        for kind in kinds:
            kind.fp32_precision = "ieee"
        if torch.amp.is_autocast_available(device.type):
            undo.enter_context(torch.autocast(device.type, enabled=False))
        yield


def weights_of(network: Network) -> dict[str, Any]:
    """A module's weights and buffers. A plain function shows none."""
    return dict(network.state_dict()) if isinstance(network, nn.Module) else {}
