from itertools import combinations

import numpy as np
import pytest
from matplotlib.figure import Figure

from topofuse.reports import probe_plots

NAMES = ["red cylinder", "magenta cylinder", "magenta sphere", "yellow cube"]
TRUE = np.array([[-1.0, -1], [1, -1], [1, 1], [-1, 1]])


@pytest.mark.parametrize(
    "points",
    [
        [[0, 0.05], [0, 0], [0.1, 0.4], [-0.8, -0.8]],
        [[-0.2, 0], [0.2, 0.02], [0.8, 0.8], [-0.8, -0.8]],
        [[-1.1, 0], [1.1, 0.5], [0, 1.2], [0, -1.2]],
    ],
    ids=["stacked", "side by side", "at the edges"],
)
def test_names_on_a_map_cover_no_point_nor_each_other_and_stay_inside(points):
    figure = Figure((4, 4))
    axes = figure.subplots()
    probe_plots.draw_map(axes, np.array(points), TRUE, NAMES, large=True)
    figure.draw_without_rendering()

    assert [(label.get_text(), list(label.xy)) for label in axes.texts] == list(zip(NAMES, points, strict=True))
    boxes = [label.get_window_extent() for label in axes.texts]
    assert not any(one.overlaps(other) for one, other in combinations(boxes, 2))
    assert not any(box.count_contains(axes.transData.transform(points)) for box in boxes)
    assert all(axes.bbox.count_contains(box.corners()) == 4 for box in boxes)
