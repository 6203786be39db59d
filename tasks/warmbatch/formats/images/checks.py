"""Decides whether some bytes are an image that a model can be shown."""

import hashlib
import io
import threading

from warmbatch_worker.errors import BadRequest, first_line
from warmbatch_worker.record import Record

MAX_BYTES = 20 * 2**20
MAX_PIXELS = 64 * 2**20
MAX_ASPECT_RATIO = 200  # Some processors scale the shorter side up first, which makes a thin line huge.
MAX_IMAGES = 64  # In one row.
UNREACHABLE = "image_unreachable"  # The code of a row whose image a retry fetches again.

_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")  # Some of Pillow's others start programs.
_DECODING = threading.Semaphore(2)  # The largest image takes a quarter of a gigabyte.


class CheckedImage(Record, frozen=True):
    digest: str
    width: int
    height: int
    size: int


def bad_image(problem: str, code: str = "invalid_image") -> BadRequest:
    """Return the error for an image. The problem is a sentence without its subject."""
    return BadRequest(f"{problem}.", "messages", code)


def too_many_bytes() -> BadRequest:
    return bad_image(f"has more than {MAX_BYTES // 2**20} MiB; compress it, or scale it down", "image_too_large")


def check_image(data: bytes) -> CheckedImage:
    """Decode the whole image, so that a worker meets no broken one, or raise `BadRequest`."""
    import PIL.Image  # Most jobs have no images.
    import PIL.ImageOps

    if len(data) > MAX_BYTES:
        raise too_many_bytes()
    too_many_pixels = bad_image(f"has more than {MAX_PIXELS:,} pixels; scale it down", "image_too_large")
    try:
        with _DECODING, PIL.Image.open(io.BytesIO(data), formats=_FORMATS) as image:
            if image.width * image.height > MAX_PIXELS:
                raise too_many_pixels
            if max(image.size) > MAX_ASPECT_RATIO * min(image.size):
                raise bad_image(f"has one side more than {MAX_ASPECT_RATIO} times as long as the other; crop it")
            if getattr(image, "is_animated", False) and image.format != "MPO":  # Cameras add previews to an MPO.
                raise bad_image("has several frames or pages, and the model would see only one; split it")
            if image.mode.startswith(("I", "F")):  # Converting it would turn nearly all of it white.
                raise bad_image("has more than 8 bits of grey; save it with 8")
            PIL.ImageOps.exif_transpose(image, in_place=True)
            width, height = image.size
    except BadRequest:
        raise
    except PIL.Image.DecompressionBombError:
        raise too_many_pixels from None
    except PIL.UnidentifiedImageError:
        raise bad_image(f"is in none of the formats {', '.join(_FORMATS)}; convert it") from None
    except Exception as error:  # Each format's decoder has errors of its own.
        raise bad_image(f"is damaged ({first_line(error)}); save it again") from None
    return CheckedImage(digest=hashlib.sha256(data).hexdigest(), width=width, height=height, size=len(data))
