"""Pinhole cameras. A camera has x right, y down and z forward, and the world has z up."""

import numpy as np


def eye_of(world_to_camera: np.ndarray) -> np.ndarray:
    """Where the camera stands in the world: (4, 4) -> (3,)."""
    return -world_to_camera[:3, :3].T @ world_to_camera[:3, 3]


def to_camera(points: np.ndarray, world_to_camera: np.ndarray) -> np.ndarray:
    """World points (..., 3) in the camera's axes."""
    return points @ world_to_camera[:3, :3].T + world_to_camera[:3, 3]


def project(points: np.ndarray, intrinsics: np.ndarray, world_to_camera: np.ndarray) -> np.ndarray:
    """World points (n, 3) as (n, 3): pixel x, pixel y and depth."""
    scaled = to_camera(points, world_to_camera) @ intrinsics.T
    return np.column_stack([scaled[:, :2] / scaled[:, 2:], scaled[:, 2]])


def unproject(pixels: np.ndarray, depth: np.ndarray, intrinsics: np.ndarray, world_to_camera: np.ndarray) -> np.ndarray:
    """Pixel positions (..., 2) at these depths (...) as world points (..., 3). It undoes `project`."""
    scaled = np.concatenate([pixels * depth[..., None], depth[..., None]], -1)
    in_camera = scaled @ np.linalg.inv(intrinsics).T
    return (in_camera - world_to_camera[:3, 3]) @ world_to_camera[:3, :3]


def floor_axes(points: np.ndarray, world_to_camera: np.ndarray) -> np.ndarray:
    """World points (n, 3) as (n, 2): how far right of the camera and ahead of it, on the floor, whatever its roll."""
    _, down, forward = world_to_camera[:3, :3]
    ahead = forward[:2]
    if np.linalg.norm(ahead) < 1e-6:  # it looks straight down or up, so the image's own vertical has to serve
        ahead = down[:2] * np.sign(forward[2])
    x, y = ahead / np.linalg.norm(ahead)
    return (points - eye_of(world_to_camera))[:, :2] @ np.array([[y, x], [-x, y]])
