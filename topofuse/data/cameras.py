import numpy as np


def eye_of(world_to_camera: np.ndarray) -> np.ndarray:
    return -world_to_camera[:3, :3].T @ world_to_camera[:3, 3]


def project(points: np.ndarray, intrinsics: np.ndarray, world_to_camera: np.ndarray) -> np.ndarray:
    """World points (n, 3) as (n, 3): pixel x, pixel y and depth."""
    seen = (points @ world_to_camera[:3, :3].T + world_to_camera[:3, 3]) @ intrinsics.T
    return np.column_stack([seen[:, :2] / seen[:, 2:], seen[:, 2]])


def floor_axes(points: np.ndarray, world_to_camera: np.ndarray) -> np.ndarray:
    """World points (n, 3) as (n, 2): how far right of the camera and ahead of it, on the floor, whatever its roll."""
    rotation, eye = world_to_camera[:3, :3], eye_of(world_to_camera)
    fx, fy = rotation[2, :2] / np.linalg.norm(rotation[2, :2])
    return (points - eye)[:, :2] @ np.array([[fy, fx], [-fx, fy]])
