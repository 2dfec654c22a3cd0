"""A ray-cast room, written out in each layout as its makers describe it. It uses none of the importer's code."""

import io
import itertools
import json
import zipfile
from dataclasses import dataclass

import numpy as np
from PIL import Image
from scipy.spatial.transform import Rotation

import import_scans
import render_scenes
from topofuse.common import outputs
from topofuse.scans import raycast


@dataclass
class Filmed:
    solids: list
    intrinsics: np.ndarray
    cameras: np.ndarray
    images: list
    masks: list
    depths: list  # millimetres


def cube(name, x, y, size):
    return raycast.Solid(name, "cube", "red", size, (x, y, size))


CUBES = [
    cube("sofa", -2.1, 0.3, 0.7),
    cube("table", 0.4, -1.9, 0.5),
    cube("stove", 2.2, 0.9, 0.6),
    cube("lamp", 0.1, 0.2, 0.3),
    cube("chair", -0.6, 2.6, 0.4),
    cube("chair", 2.6, -2.3, 0.4),
]


def film(solids=CUBES, frames=4, width=128, height=96):
    """The frames are cut from square ones, so that a mix-up of width and height shows."""
    cameras = render_scenes.fly(np.random.default_rng(0), solids, 0, frames, free=True)
    top = (width - height) // 2
    intrinsics = raycast.intrinsics(width)
    intrinsics[1, 2] -= top
    filmed = Filmed(solids, intrinsics, cameras, [], [], [])
    for camera in cameras:
        image, mask, depth = (pixels[top : top + height] for pixels in raycast.render(solids, camera, width))
        filmed.images.append(image)
        filmed.masks.append(mask)
        filmed.depths.append(np.where(depth < 60, np.round(depth * 1000), 0).astype(np.uint16))
    return filmed


def save(pixels, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path)


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


def spaced_out(values):
    return " ".join(map(str, np.ravel(values)))


def plain_scan(filmed, folder, scan_id="room", masks=True, depth=True):
    """Writes the pictures, and returns the scan's line."""
    frames = []
    for number, camera in enumerate(filmed.cameras):
        frame = {"intrinsics": filmed.intrinsics.tolist(), "camera_to_world": np.linalg.inv(camera).tolist()}
        series = {"image": filmed.images, "mask": masks and filmed.masks, "depth": depth and filmed.depths}
        for key, pictures in series.items():
            if pictures:
                frame[key] = f"{key}/{number}.png"
                save(pictures[number], folder / frame[key])
        frames.append(frame)
    objects = [{"name": s.name, "centre": list(s.world_position), "size": [2 * s.size] * 3} for s in filmed.solids]
    return {"id": scan_id, "frames": frames, "objects": objects}


def write_plain(folder, *scans):
    write(folder / "scans.jsonl", "".join(json.dumps(scan) + "\n" for scan in scans))
    return folder / "scans.jsonl"


def write_scannet(filmed, root, name="scene9000_00", alignment=None, listed=1):
    """The files' world is the room's with `alignment` undone. Frames are numbered 0, 5, 10, and frame 7 is lost."""
    folder = root / "scans" / name
    alignment = np.eye(4) if alignment is None else alignment
    write(folder / f"{name}.txt", f"axisAlignment = {spaced_out(alignment)}\nsceneType = Living room / Lounge\n")

    # The depth camera sees 4 pixels more on every side.
    for camera, border in (("color", 0), ("depth", 4)):
        intrinsics = np.eye(4)
        intrinsics[:3, :3] = filmed.intrinsics
        intrinsics[:2, 2] += border
        write(folder / f"intrinsic/intrinsic_{camera}.txt", "\n".join(map(spaced_out, intrinsics)))
    with zipfile.ZipFile(folder / f"{name}_2d-instance-filt.zip", "w") as archive:
        for index, camera in enumerate(filmed.cameras):
            save(filmed.images[index], folder / f"color/{5 * index}.jpg")
            save(np.pad(filmed.depths[index], 4), folder / f"depth/{5 * index}.png")
            pose = np.linalg.inv(camera @ alignment)
            write(folder / f"pose/{5 * index}.txt", "\n".join(map(spaced_out, pose)))
            mask = io.BytesIO()
            values = filmed.masks[index] + (filmed.masks[index] > 0) * (listed - 1) * len(filmed.solids)
            Image.fromarray(values.astype(np.uint8)).save(mask, "PNG")
            archive.writestr(f"instance-filt/{5 * index}.png", mask.getvalue())
    save(filmed.images[0], folder / "color/7.jpg")
    write(folder / "pose/7.txt", "-inf -inf -inf -inf\n" * 4)

    signs = np.array(list(itertools.product((-1, 1), repeat=3)))
    corners = np.concatenate([solid.world_position + solid.size * signs for solid in filmed.solids])
    vertices = np.zeros(len(corners), [("place", "<f4", 3), ("colour", "u1", 4)])
    vertices["place"] = (corners - alignment[:3, 3]) @ alignment[:3, :3]
    header = f"ply\nformat binary_little_endian 1.0\ncomment VCGLIB generated\nelement vertex {len(corners)}\n"
    header += "".join(f"property float {axis}\n" for axis in "xyz")
    header += "".join(f"property uchar {channel}\n" for channel in ("red", "green", "blue", "alpha"))
    header += "element face 0\nproperty list uchar int vertex_indices\nend_header\n"
    (folder / f"{name}_vh_clean_2.ply").write_bytes(header.encode() + vertices.tobytes())
    segments = [100 + vertex // 4 for vertex in range(len(corners))]
    write(folder / f"{name}_vh_clean_2.0.010000.segs.json", json.dumps({"segIndices": segments}))
    groups = []
    for index, solid in list(enumerate(filmed.solids)) * listed:
        groups.append({"objectId": len(groups), "label": solid.name, "segments": [100 + 2 * index, 101 + 2 * index]})
    write(folder / f"{name}.aggregation.json", json.dumps({"segGroups": groups}))
    return root / "scans"


def write_arkitscenes(filmed, root, video="50000001", turns=0):
    """The device was held so that its frames need `turns` clockwise quarter turns. Times pass from 9.9 to 10."""
    folder = root / "3dod/Training" / video / f"{video}_frames"
    lines = []
    for index, camera in enumerate(filmed.cameras):
        image = filmed.images[index]
        depth = filmed.depths[index]
        (fx, _, cx), (_, fy, cy), _ = filmed.intrinsics
        for _ in range(turns):
            fx, fy, cx, cy = fy, fx, cy, image.shape[1] - 1 - cx
            image = np.rot90(image)
            depth = np.rot90(depth)
            camera = np.stack([camera[1], -camera[0], camera[2], camera[3]])
        time = 9.8 + index / 10
        save(image, folder / f"lowres_wide/{video}_{time:.3f}.png")
        save(depth, folder / f"lowres_depth/{video}_{time:.3f}.png")
        pincam = spaced_out([image.shape[1], image.shape[0], fx, fy, cx, cy])
        write(folder / f"lowres_wide_intrinsics/{video}_{time + 0.001 * (index % 2):.3f}.pincam", pincam)
        lines.append(spaced_out([time + 0.002, *Rotation.from_matrix(camera[:3, :3]).as_rotvec(), *camera[:3, 3]]))
    save(image, folder / f"lowres_wide/{video}_9.850.png")  # No pose is near this frame.
    write(folder / "lowres_wide.traj", "\n".join(lines))

    data = []
    for solid in filmed.solids:
        box = {"centroid": solid.world_position, "axesLengths": [2 * solid.size] * 3}
        box["normalizedAxes"] = [0, 1, 0, 0, 0, 1, 1, 0, 0]
        data.append({"label": solid.name, "segments": {"obbAligned": box}})
    write(folder.parent / f"{video}_3dod_annotation.json", json.dumps({"skipped": False, "data": data}))
    return root / "3dod"


def write_kitti(filmed, root):
    """The first frame, whose camera must be level and face along y. The reference camera is 6 cm to its right."""
    offset = np.array([0.06, 0, 0])
    projection = filmed.intrinsics @ np.column_stack([np.eye(3), offset])
    save(filmed.images[0], root / "training/image_2/000007.png")
    write(root / "training/calib/000007.txt", f"P0: {spaced_out(np.eye(3, 4))}\nP2: {spaced_out(projection)}\n")
    lines = []
    for solid in filmed.solids:
        bottom = filmed.cameras[0][:3] @ [*solid.world_position[:2], 0, 1] - offset
        lines.append(f"{solid.name.title()} 0 0 0 0 0 0 0 {spaced_out([2 * solid.size] * 3)} {spaced_out(bottom)} 0")
    write(root / "training/label_2/000007.txt", "\n".join(lines))
    return root


def run_import(layout, scans, out, *flags):
    with outputs.HELD:
        import_scans.main(["--layout", layout, "--scans", str(scans), "--out", str(out), "--workers", "1", *flags])
    return out


def read_json(path):
    return json.loads(path.read_text())


def split(out, name):
    return [json.loads(line) for line in (out / f"{name}.jsonl").read_text().splitlines()]


def pictures(out, scan_id, series, clip=0):
    paths = sorted((out / "scenes" / scan_id / f"t{clip}" / series).iterdir())
    return np.stack([Image.open(path) for path in paths])
