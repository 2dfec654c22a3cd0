"""The largest inputs that are accepted. Each is checked before the work or memory that it would cost is spent."""

from topofuse.common.errors import UserError

IMAGE_PIXELS = 80_000_000  # of one image or frame, as stored and at each step of its resizing
SAMPLE_PIXELS = 1_000_000_000  # of all the frames of a sample, decoded
FRAMES = 1024  # per sample
TOKENS = 131_072  # per sample
ROW_CHARACTERS = 1_000_000  # of a row of a JSON or JSON Lines file
NESTING = 32  # of lists and objects in a row
FILE_BYTES = 2 * 2**30  # of what is read whole: a .json file, or a member of a zip archive
SCENES = 1_000_000
SEED = 2**63 - 1
SCAN_OBJECTS = 1024  # of an imported scan
SCAN_FRAMES = 100_000  # of an imported scan, before it is cut into clips
SCAN_CHARACTERS = 64_000_000  # of a line of the plain layout, which lists every frame of a scan


def check(what: str, amount: int, limit: int, unit: str, advice: str = "") -> None:
    """Refuse an `amount` that is over its `limit`. `what` names the input, and `advice` says how to fix it."""
    if amount > limit:
        message = f"{what} has {amount:,} {unit}, and the limit is {limit:,}"
        if advice:
            message += f"; {advice}"
        raise UserError(message)


def check_image(what: str, size: tuple[int, int]) -> None:
    width, height = size
    check(f"{what} ({width} x {height})", width * height, IMAGE_PIXELS, "pixels", "scale it down")


def check_sample(what: str, frames: int, pixels: int = 0) -> None:
    check(what, frames, FRAMES, "frames", "use fewer, or --frames")
    check(what, pixels, SAMPLE_PIXELS, "pixels in all", "use fewer or smaller frames")
