"""The detection set against OpenVINO, whose operators of the same names descend from clDNN's."""

import numpy as np
import pytest

import anydnn
from anydnn import ops
from tests.support.cldnn_cases import PRIORS, REGIONS, SHARES, X, normal, uniform
from tests.support.export_helpers import topology_of

pytestmark = pytest.mark.peers


@pytest.fixture(scope="module")
def both():
    """Runs a call of ours and one of theirs on the same arrays."""
    import openvino
    from openvino import opset8

    core = openvino.Core()

    def run(ours, theirs, *arrays):
        topology, feed = topology_of(ours, arrays)
        (got,) = anydnn.Network(topology, device="reference").run(feed).values()
        inputs = [opset8.parameter(x.shape, x.dtype) for x in arrays]
        model = openvino.Model([theirs(opset8, *inputs).output(0)], inputs)
        compiled = core.compile_model(model, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
        return got, compiled(list(arrays))[0].reshape(got.shape)

    return run


def assert_close(got, wanted):
    assert np.ptp(wanted) > 0
    np.testing.assert_allclose(got, wanted, rtol=1e-5, atol=1e-4)


@pytest.mark.parametrize("flip", [False, True])
def test_prior_box(flip, both):
    sizes = {"min_size": [30.0, 50.0], "max_size": [60.0, 70.0], "aspect_ratio": [2.0, 3.0]}
    rest = {"flip": flip, "clip": not flip, "variance": [0.1, 0.1, 0.2, 0.2]}
    assert_close(
        *both(
            lambda x: ops.prior_box(x, (90, 120), *sizes.values(), *rest.values(), 8, 0.25),
            lambda ov, x: ov.prior_box(
                *map(ov.constant, ([9, 11], [90, 120])),
                sizes | rest | {"step": 8.0, "offset": 0.25},
            ),
            X,
        )
    )


@pytest.mark.parametrize("code_type", ["corner", "center_size"])
@pytest.mark.parametrize("share_location", [True, False])
def test_detection_output(code_type, share_location, both):
    same = {"nms_threshold": 0.4, "top_k": 30, "confidence_threshold": 0.3}
    same["share_location"] = share_location
    theirs = same | {"keep_top_k": [15], "normalized": True}
    theirs["code_type"] = f"caffe.PriorBoxParameter.{code_type.upper()}"
    assert_close(
        *both(
            lambda *xs: ops.detection_output(*xs, 4, 15, code_type=code_type, **same),
            lambda ov, *xs: ov.detection_output(*xs, theirs),
            *(normal(2, 160 if share_location else 640), uniform(2, 160), PRIORS[..., 0]),
        )
    )


@pytest.mark.parametrize("framework", ["", "tensorflow"])
def test_proposal(framework, both):
    ours = {"coordinates_offset": 0, "swap_xy": True, "initial_clip": True, "round_ratios": False}
    ours = ours | {"shift_anchors": True} if framework else {}
    counts = {"pre_nms_topn": 200, "post_nms_topn": 30}
    counts |= dict.fromkeys(["base_size", "feat_stride", "min_size"], 16)
    theirs = {name: np.uint32(n) for name, n in counts.items()}
    theirs |= {"nms_thresh": np.float32(0.5), "ratio": np.float32([0.5, 1, 2])}
    theirs["scale"] = np.float32([2, 4])
    assert_close(
        *both(
            lambda *xs: ops.proposal(*xs, [0.5, 1, 2], [2, 4], 200, 30, 0.5, **ours),
            lambda ov, *xs: ov.proposal(*xs, theirs | {"framework": framework}),
            *(uniform(2, 12, 9, 11), normal(2, 24, 9, 11, scale=0.3), np.float32([140, 170, 1.6])),
        )
    )


def test_roi_pooling(both):
    regions, shares, x = REGIONS[REGIONS[:, 0] >= 0], SHARES[:3], normal(7, 18, 9, 11)
    for ours, theirs, rois in [
        (
            lambda *xs: ops.roi_pooling(*xs, (3, 4), "max", 0.5),
            lambda ov, *xs: ov.roi_pooling(*xs, [3, 4], 0.5, "max"),
            regions,
        ),
        (
            lambda *xs: ops.roi_pooling(*xs, (3, 4), "bilinear"),
            lambda ov, *xs: ov.roi_pooling(*xs, [3, 4], 1.0, "bilinear"),
            shares,
        ),
        (
            lambda *xs: ops.roi_pooling(*xs, 3, "average", 0.5, 3),
            lambda ov, *xs: ov.psroi_pooling(*xs, 2, 3, 0.5, 1, 1, "average"),
            regions,
        ),
    ]:
        assert_close(*both(ours, theirs, x, rois))


@pytest.mark.parametrize("do_softmax", [True, False])
def test_region_yolo(do_softmax, both):
    assert_close(
        *both(
            lambda x: ops.region_yolo(x, 3, do_softmax=do_softmax),
            lambda ov, x: ov.region_yolo(x, 4, 3, 2, do_softmax, [0, 1], 1, 3),
            normal(2, 16, 5, 6),
        )
    )


def test_reorg_yolo(both):
    x = normal(2, 8, 4, 6)
    assert_close(*both(lambda x: ops.reorg_yolo(x, 2), lambda ov, x: ov.reorg_yolo(x, [2]), x))
