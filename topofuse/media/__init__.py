"""Images, frame folders and videos as lists of upright RGB frames."""

from pathlib import Path

from topofuse.common.errors import UserError
from topofuse.media.images import (
    IMAGE_SUFFIXES,
    Animation,
    Blob,
    Frames,
    Images,
    Stills,
    choose,
    frame_files,
    is_still,
    read_timed,
)


def open_frames(path: Path | Blob) -> Frames:
    """An image, a frame folder or a video, with none of its frames decoded yet."""
    if isinstance(path, Path):
        if not path.exists():
            raise UserError(f"{path} does not exist")
        if path.is_dir():
            return Stills(frame_files(path))
        if is_still(path):
            return Stills([path])
        if path.suffix.lower() in IMAGE_SUFFIXES:
            return Animation(path)

    from topofuse.media.video import open_video  # Only a video needs PyAV, which a GPU machine may lack.

    return open_video(path)


def load_frames(path: str | Path, count: int | None) -> Images:
    """An image, a frame folder or a video as up to `count` upright RGB frames, evenly spaced in time. None is all."""
    if count is not None and count < 1:
        raise UserError(f"count must be at least 1, not {count}")
    frames = open_frames(Path(path))
    return read_timed(frames, choose(frames, count))
