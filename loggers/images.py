"""Tensors, arrays and figures as the pictures that both trackers take."""

import io
from typing import Any

import numpy as np
import torch
from PIL import Image

_CHANNELS = (1, 3, 4)


def as_picture(image: Any) -> Image.Image:
    """Floats within 0 to 1 and integers within 0 to 255 stay as they are. Others are stretched."""
    if hasattr(image, "savefig") or hasattr(image, "figure"):
        (image if hasattr(image, "savefig") else image.figure).savefig(
            file := io.BytesIO(), format="png"
        )
        image = Image.open(file)
    if isinstance(image, Image.Image):
        if image.mode[0] not in "FI":
            return image.convert("RGBA" if image.has_transparency_data else "RGB")
    elif is_tensor := isinstance(image, torch.Tensor):
        image = (image.float() if image.is_floating_point() else image).numpy(force=True)
        return _of_array(image, channels_first=is_tensor)
    return _of_array(np.asarray(image), channels_first=False)


def _of_array(array: Any, channels_first: bool) -> Image.Image:
    pixels = array[0] if array.ndim == 4 and len(array) == 1 else array
    pixels = pixels[..., None] if array.ndim == 2 else pixels
    axes = [at for at in (0, 2) if pixels.ndim == 3 and pixels.shape[at] in _CHANNELS]
    if not axes or not pixels.size or pixels.dtype.kind not in "biuf":
        raise ValueError(
            f"An image has a height, a width, and 1, 3 or 4 channels before or after those, but "
            f"this is {array.dtype} of shape {array.shape}. Log the images of a batch one by one, "
            "or join them into one. For a file, pass PIL.Image.open(path)."
        )
    axis = axes[0] if channels_first and array.ndim > 2 else axes[-1]
    pixels = np.moveaxis(pixels, axis, 2)
    parts = [pixels[..., :3], pixels[..., 3:]] if pixels.shape[2] == 4 else [pixels]  # and alpha
    pixels = np.concatenate([_as_bytes(each, is_mask=pixels.shape[2] == 1) for each in parts], 2)
    return Image.fromarray(pixels.repeat(3, 2) if pixels.shape[2] == 1 else pixels)


def _as_bytes(pixels: Any, is_mask: bool) -> Any:
    finite = pixels[np.isfinite(pixels)]
    low, high = (float(finite.min()), float(finite.max())) if finite.size else (0.0, 1.0)
    top = 255 if pixels.dtype.kind in "iu" and (high > 1 or not is_mask) else 1
    if low >= -0.001 * high and high < top + 0.001:
        low, high = 0, top
    elif low == high:
        low = min(low, 0)
    scaled = np.nan_to_num((pixels.astype(np.float64) - low) / (high - low or 1))
    return (scaled.clip(0, 1) * 255).round().astype(np.uint8)
