import json

import numpy as np
import pytest
from PIL import Image

from topofuse.common.errors import UserError
from topofuse.data import spar_marks

RED, BLUE, GREEN, YELLOW = (255, 0, 0), (0, 0, 255), (0, 128, 0), (255, 255, 0)
LIME, CYAN, WHITE = (0, 255, 0), (0, 225, 225), (255, 255, 255)
PLACES = {"red": 100, "blue": 300, "green": 500, "yellow": 700}
# Every key at once: what is drawn must follow from the type alone. Index entries 0-3 name images 4-1.
EVERYTHING = (
    {f"{color}_point": [[x, 250]] for color, x in PLACES.items()}
    | {f"{color}_bbox": [[x, 200, x + 100, 400]] for color, x in PLACES.items()}
    | {"point_list": [[[100, 100], [500, 500]]], "bbox_list": [[[100, 100, 300, 300], [500, 500, 700, 700]]]}
    | {"point_img_idx": [[4, 3, 2, 1]], "bbox_img_idx": [[4, 3, 2, 1]]}
)


def painted(kind, **changes):
    images = [Image.new("RGB", (1296, 968)) for _ in range(5)]
    for mark in spar_marks.parse(json.dumps(EVERYTHING | {"type": kind} | changes), len(images))[1]:
        spar_marks.paint(images[mark.image], mark)
    return images


def colours(images):
    found = {
        index: {color for count, color in image.getcolors(10**6) if count > 900} for index, image in enumerate(images)
    }
    return {index: colors - {(0, 0, 0)} for index, colors in found.items() if len(colors) > 1}


def extent(image, color):
    rows, columns = np.nonzero((np.asarray(image) == color).all(2))
    return columns.min(), rows.min(), columns.max(), rows.max()


EXPECTED = {
    "distance_prediction_oc": ("dot", {0: {RED}}),
    "depth_prediction_oc distance_prediction_oo": ("dot", {0: {RED, BLUE}}),
    "depth_prediction_oo distance_infer_center_oo": ("dot", {0: {RED, BLUE, GREEN}}),
    "spatial_volume_infer position_matching": ("box", {0: {RED}}),
    "obj_spatial_relation_oo": ("box", {0: {RED, BLUE}}),
    "spatial_imagination_oc": ("box", {0: {RED, BLUE, GREEN}}),
    "spatial_imagination_oo": ("box", {0: {RED, BLUE, GREEN, YELLOW}}),
    "distance_prediction_oc_mv": ("dot", {4: {RED}}),
    "depth_prediction_oc_mv distance_prediction_oo_mv distance_prediction_oo_video": ("dot", {4: {RED}, 3: {BLUE}}),
    "depth_prediction_oo_mv": ("dot", {4: {RED}, 3: {BLUE}, 2: {GREEN}}),
    "distance_infer_center_oo_mv": ("dot", {4: {RED}, 3: {GREEN}, 2: {BLUE}}),
    "obj_frame_locate": ("box", {4: {RED}}),
    "obj_spatial_relation_oc_mv": ("box", {4: {RED, BLUE, GREEN}}),
    "spatial_imagination_oc_mv": ("box", {2: {RED}, 4: {GREEN}, 3: {BLUE}}),
    "spatial_imagination_oo_mv": ("box", {2: {RED}, 4: {GREEN}, 3: {BLUE}, 1: {YELLOW}}),
    "spatial_imagination_map_mv": ("box", {4: {BLUE, LIME}, 3: {BLUE, LIME}}),
    "distance_infer_center_oo_video": ("dot", {4: {BLUE, LIME}, 3: {BLUE, LIME}}),
    "spatial_imagination_oc_video": ("box", {4: {LIME, WHITE}, 3: {BLUE, WHITE}, 2: {RED, WHITE}}),
    "spatial_imagination_oo_video": ("box", {4: {LIME, WHITE}, 3: {BLUE, WHITE}, 2: {RED, WHITE}, 1: {CYAN, WHITE}}),
    "distance_infer_center_oc distance_infer_center_oc_mv view_change_infer camera_motion_infer appearance_order "
    "spatial_imagination_oc_video_hard spatial_imagination_oo_video_hard room_size obj_count nav": ("", {}),
}


@pytest.mark.parametrize("kind, shape, expected", [(k, *v) for names, v in EXPECTED.items() for k in names.split()])
def test_each_type_paints_its_colours_on_its_images(kind, shape, expected):
    images = painted(kind)
    assert colours(images) == expected
    for index, colors in expected.items():
        x1, _, x2, _ = extent(images[index], min(colors))
        assert (x2 - x1 == 40) == (shape == "dot")


def test_types_that_draw_the_boxes_present():
    assert colours(painted("obj_spatial_relation_oo_mv", blue_bbox=None)) == {4: {RED}, 3: {GREEN}}
    assert colours(painted("obj_spatial_relation_oo_mv", red_bbox=[None])) == {4: {BLUE}, 3: {GREEN}}
    assert colours(painted("obj_spatial_relation_oc_mv", red_bbox=[[]], green_bbox=[])) == {4: {BLUE}}


def test_sizes_and_places():
    assert extent(painted("distance_prediction_oc", red_point=[[500, 250]])[0], RED) == (628, 222, 668, 262)
    frame = painted("spatial_volume_infer", red_bbox=[[100, 200, 300, 400]])[0]
    assert extent(frame, RED) == (112, 176, 406, 404)
    assert [frame.getpixel((x, 300)) == RED for x in (111, 112, 131, 132)] == [False, True, True, False]

    image = painted("spatial_imagination_map_mv")[4]  # the box is (129, 96, 388, 290)
    assert extent(image, BLUE) == (99, 66, 418, 320)
    _, top, right, bottom = extent(image, LIME)
    assert top > 300 and abs(right - 408) < 8 and 40 < bottom - top < 70
    low = painted("spatial_imagination_map_mv", bbox_list=[[[100, 100, 300, 990]]])[4]
    assert extent(low, LIME)[3] < 958  # no room below, so the label moves inside


def test_labels():
    def labels(kind):
        return [mark.label for mark in spar_marks.parse(EVERYTHING | {"type": kind}, 5)[1]]

    assert labels("distance_infer_center_oo_video") == ["objectA", "object0"]
    assert labels("spatial_imagination_map_mv") == ["object0", "object1"]
    assert labels("spatial_imagination_oo_video") == ["object0", "object1", "object2", "object3"]


@pytest.mark.parametrize(
    "info, message",
    [
        ("{", "bad spar_info"),
        ({"type": "new_task"}, "unknown type 'new_task'"),
        ({"type": "distance_prediction_oc"}, "no entry 'red_point'"),
        ({"type": "distance_prediction_oc", "red_point": [[1, 2, 3]]}, "a dot at"),
        (EVERYTHING | {"type": "obj_frame_locate"}, "image 4 of 2"),
        (EVERYTHING | {"type": "obj_spatial_relation_oo_mv"}, "3 boxes"),
    ],
)
def test_bad_info_is_explained(info, message):
    with pytest.raises(UserError, match=message):
        spar_marks.parse(info, 2)
