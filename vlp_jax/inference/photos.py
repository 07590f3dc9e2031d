"""The forms in which a program may give a picture: a path, a file's bytes, a Pillow image, or a uint8 array."""

import io
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from vlp_jax.data.formats.embedded import EmbeddedFile, File
from vlp_jax.data.formats.pixels import image_of_array
from vlp_jax.errors import UserError
from vlp_jax.inference.predictor import checked_list
from vlp_jax.prepare.images import image_or_reason, upright_rgb

Photo = str | os.PathLike | bytes | bytearray | io.BytesIO | EmbeddedFile | Image.Image | np.ndarray
FORMS = "a path, a file's bytes, a Pillow image or a uint8 array"


def checked_photos(images: Iterable[Any], allowed: Any = Photo) -> list[Any]:
    """Return a caller's images as a list, with Pillow images for arrays. A batch may be one array too."""
    if isinstance(images, np.ndarray) and images.ndim == 4:
        images = list(images)
    photos = checked_list(images, allowed, "image", FORMS)
    for number, photo in enumerate(photos):
        if isinstance(photo, Image.Image):
            photo.load()  # Here, because two threads must not load one image.
        elif isinstance(photo, bytearray | io.BytesIO):
            photos[number] = photo.getvalue() if isinstance(photo, io.BytesIO) else bytes(photo)
        elif isinstance(photo, np.ndarray):
            try:
                photos[number] = image_of_array(photo)
            except ValueError as error:
                raise UserError(f"Image {number + 1} cannot be read: {error}. Convert it.") from error
    return photos


def file_of(photo: Any) -> File:
    """Return the file of a checked photo that is not a Pillow image."""
    return photo if isinstance(photo, bytes | EmbeddedFile) else Path(photo).expanduser()


def decoded(photo: Any) -> Image.Image | str:
    """Return a checked photo upright and in RGB, or the reason why it cannot be read."""
    return upright_rgb(photo) if isinstance(photo, Image.Image) else image_or_reason(file_of(photo), None)


def unreadable(photo: object, reason: str) -> UserError:
    """Return the message for a photo that cannot be read."""
    name = f"The image of {len(photo):,} bytes" if isinstance(photo, bytes) else photo
    return UserError(f"{name} cannot be read: {reason}. Give a picture such as a JPEG or PNG.")
