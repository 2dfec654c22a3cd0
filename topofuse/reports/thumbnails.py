"""What an item shows, as one small picture for the pages of items."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from PIL import Image, ImageOps
from tqdm import tqdm

from topofuse.common import files
from topofuse.common.errors import UserError, explain, warn
from topofuse.media.images import spaced
from topofuse.media.references import Media

FRAMES = 8
HEIGHT = 128
GAP = 4


def name(media_digest: str) -> str:
    """Its path within a run's folder."""
    return f"frames/{media_digest.replace('/', '-')}.jpg"


def write(run: Path, media_digest: str, images: Sequence[Image.Image]) -> None:
    """Some of the images side by side, each in its own shape."""
    small = [ImageOps.contain(images[index], (16 * HEIGHT, HEIGHT)) for index in spaced(len(images), FRAMES)]
    strip = Image.new("RGB", (sum(image.width + GAP for image in small) - GAP, HEIGHT), "white")
    left = 0
    for image in small:
        strip.paste(image, (left, 0))
        left += image.width + GAP
    with files.atomic(run / name(media_digest)) as scratch:
        strip.save(scratch, "JPEG", quality=80)


def fill_in(run: Path, digests: Mapping[Media, str | None], frames: int | None) -> None:
    """Write those that are missing, as they are for the replies that an earlier release stored."""
    missing = {media: digest for media, digest in digests.items() if digest and not (run / name(digest)).exists()}
    for media, digest in tqdm(missing.items(), "drawing thumbnails", delay=5, leave=False):
        try:
            if images := media.load(frames):
                write(run, digest, images)
        except (UserError, OSError) as error:
            warn(f"the page lacks a picture: {explain(error)}")
