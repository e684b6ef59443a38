"""clDNN's primitives on operands that are wrong, empty or of 16 bits; and the fillers."""

import numpy as np
import pytest

import anydnn
from anydnn import ops
from tests.support import error
from tests.support.cldnn_cases import CASES, PRIORS, R, W, X, as_list
from tests.support.export_helpers import topology_of

ROIS, INDICES = np.zeros((2, 5)), np.zeros(X.shape, int)

MISTAKES = [
    (lambda x: ops.activation(x, "tanh"), "activation: the function must be 'none', .*'exp'"),
    (lambda x: ops.activation(x, "clamp", 0), "clamp needs the parameter b"),
    (lambda x: ops.activation(x, "clamp", 1, 0), "needs a <= b"),
    (lambda x: ops.activation(x, "relu", 0.1), "relu has no parameter a"),
    (lambda x: ops.activation(x, "elu", np.ones(11)), "one element for each feature"),
    (lambda x: ops.activation_grad(x[1:], x, "relu"), "must have the shape of grad"),
    (lambda x: ops.eltwise([x]), "at least two operands"),
    (lambda x: ops.eltwise([x, x], "max", [1, 2]), "only a sum takes coefficients"),
    (lambda x: ops.eltwise([x, x], coefficients=[1]), "need as many coefficients"),
    (lambda x: ops.eltwise([x, x], strides=[1, 2]), "do not broadcast"),
    (lambda x: ops.pooling(x, "bilinear", 2), "mode must be"),
    (lambda x: ops.pooling(x, "max", stride=2), "needs a window's size"),
    (lambda x: ops.pooling(x, "max", 2, output_size=6), "would start beyond"),
    (lambda x: ops.pooling(x, "max", 2, padding="same"), "padding must be"),
    (lambda x: ops.max_unpooling(x, x, 2), "indices must be integers"),
    (lambda x: ops.max_unpooling(x, INDICES), "size or the output_size"),
    (lambda x: ops.average_unpooling(x, 2, output_size=10), "would start beyond"),
    (lambda x: ops.upsampling(x, 1.5), "scale must be a positive integer"),
    (lambda x: ops.deconvolution(x, X[:4], output_padding=1, output_size=9), "not both"),
    (lambda x: ops.mvn(x[0, 0]), "batch, features, spatial"),
    (lambda x: ops.normalize(x, np.ones(3)), "one element for each feature"),
    (lambda x: ops.contract(x, "mean", 1), "mode must be"),
    (lambda x: ops.arg_max_min(x, top_k=5, axis=1), "k must be from 0"),
    (lambda x: ops.lookup_table(x, np.zeros((3, 2), int)), "do not broadcast"),
    (lambda x: ops.index_select(x, INDICES), "a vector of indices"),
    (lambda x: ops.embed(x, np.ones((3, 2))), "indices must be integers"),
    (lambda x: ops.reorder(x, mean=np.ones(11)), "one element for each feature"),
    (lambda x: ops.reorder(x, mean=np.ones((4, 11, 9))), "must broadcast"),
    (lambda x: ops.permute(x, (0, 1, 1, 2)), "each axis"),
    (lambda x: ops.split(x, offsets=[(0, 2, 0, 0), (0, 1, 0, 0)]), "must ascend"),
    (lambda x: ops.crop(x, 5, 5), "does not lie within"),
    (lambda x: ops.border(x, -1), "lower must be a size from 0"),
    (lambda x: ops.broadcast(x, (7, 6, 9, 11), cyclic=True), "must divide"),
    (lambda x: ops.broadcast(x, (7, 8, 9, 11)), "do not broadcast"),
    (lambda x: ops.lstm(x[..., :6], W, R), r"the input must be \(batch, time, 6\)"),
    (lambda x: ops.lstm(x[:, 0, :, :6], W[:, :16], R), r"weights must be .*\(2, 20, 6\)"),
    (lambda x: ops.lstm(x[:, 0, :, :6], W, R, None, np.ones((2, 7, 5))), "initial_hidden must"),
    (lambda x: ops.lstm(x[:, 0, :, :6], W, R, direction="forward"), "cannot run forward"),
    (lambda x: ops.lstm(x[:, 0, :, :6], W, R, gate_order="ifgo"), "gate_order"),
    (lambda x: ops.lstm(x[:, 0, :, :6], W, R, clip=0), "None for no clipping"),
    (lambda x: ops.lstm_gemm(x[:, 0, 0, :6], W, R, direction=2), "none at 2"),
    (lambda x: ops.lstm_elt(x), r"4 \* units"),
    (lambda x: ops.condition(x, X, abs, abs, offset=1, name="c"), "c:compare.*does not lie"),
    (lambda x: ops.condition(x, 0, abs, ops.sum), "in one branch"),
    (lambda x: ops.prior_box(x, 300, [30], [20]), "below its max size"),
    (lambda x: ops.prior_box(x, 300, [30], variances=[1, 2]), "1 or 4 numbers"),
    (lambda x: ops.detection_output(x, x, PRIORS, 4, 10), "locations must hold"),
    (lambda x: ops.detection_output(x, x, PRIORS[:, :1], 4, 10), "priors must be"),
    (lambda x: ops.detection_output(x, x, PRIORS, 4, 10, top_k=-1), "top_k must be a positive"),
    (lambda x: ops.detection_output(x, x, PRIORS, 4, 10, background=4), "background must be"),
    (lambda x: ops.proposal(x, x, [9, 9, 1]), "scores must be"),
    (lambda x: ops.proposal(x[:, :2], x, [9, 9], [1], [1]), "image_info must be"),
    (lambda x: ops.roi_pooling(x, ROIS[:, 1:], 2), "rois must be"),
    (lambda x: ops.roi_pooling(x, ROIS, 2, group_size=3), "do not divide"),
    (lambda x: ops.roi_pooling(x, ROIS, 2, "bilinear", 0.5), "1 for bilinear"),
    (lambda x: ops.pyramid_roi_align(X[:, 0, :, :4], [x, x[:, 1:]], 9, 2), "share batch"),
    (lambda x: ops.region_yolo(x, 2), r"anchors \* 7"),
    (lambda x: ops.reorg_yolo(x, 2), "must be multiples"),
    (lambda x: ops.convolution_grad_input(x, X[:4, :, :3, :3], output_size=9), "forward result"),
    (lambda x: ops.convolution_grad_weights(x, x, 3), "forward result"),
    (lambda x: ops.fully_connected_grad_input(x[:, :, 0, 0], x, X), "forward result"),
    (lambda x: ops.fully_connected_grad_weights(x[1:], x), r"must be \(batch, out\)"),
    (lambda x: ops.softmax_loss_grad(x, x[..., 0]), "labels must be integers"),
]


@pytest.mark.parametrize(("call", "message"), MISTAKES)
def test_operands_are_checked_at_the_call(call, message):
    with pytest.raises(anydnn.ShapeError, match=message):
        call(anydnn.Topology().input("x", X.shape))


def test_contents_that_point_nowhere_are_errors(device):
    t = anydnn.Topology()
    x, rois = t.input("x", (1, 2, 2, 2)), t.input("rois", (1, 5))
    t.output("back", ops.max_unpooling(x, t.input("at", x.shape, "int64"), 1, name="back"))
    t.output("pooled", ops.roi_pooling(x, rois, 1, "bilinear", name="pooled"))
    network, places = anydnn.Network(t, device=device), np.arange(8).reshape(x.shape)
    feed = {"x": X[:1, :2, :2, :2], "rois": ROIS[:1], "at": places}
    with pytest.raises(anydnn.InputError, match=r"back.*outside its own feature map"):
        network.run(feed | {"at": places[:, ::-1]})
    with pytest.raises(anydnn.InputError, match=r"pooled.*nor an image of the batch"):
        network.run(feed | {"rois": ROIS[:1] + 1})
    assert np.array_equal(network.run(feed)["back"], feed["x"])


def run_row(row, change, device):
    topology, feed = topology_of(row.call, [change(x) for x in row.operands])
    return list(anydnn.Network(topology, device=device).run(feed).values())


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("name", sorted(CASES))
def test_16_bit_operands(name, dtype):
    """The results are those of the rounded operands, themselves rounded a few times at most."""
    for row in CASES[name][:2]:
        rounded = [x.astype(dtype) if x.dtype == np.float32 else x for x in row.operands]
        exact = [x.astype(np.float32) if x.dtype == dtype else x for x in rounded]
        results = run_row(row._replace(operands=rounded), lambda x: x, "reference")
        for got, wanted in zip(results, row._replace(operands=exact).expected(), strict=True):
            assert error(got, wanted) <= (1e-3 if dtype == "float16" else 8e-3)


NEED_A_SAMPLE = {"batch_norm_training", "condition", "crop", "border", "max_unpooling"}


@pytest.mark.parametrize("name", sorted(set(CASES) - NEED_A_SAMPLE - {"roi_pooling"}))
def test_an_empty_batch(name):
    row = CASES[name][0]
    results = run_row(row, lambda x: x[:0] if x.shape[0] == 7 else x, "reference")
    for got, full in zip(results, as_list(row.expected()), strict=True):
        assert got.ndim == full.ndim
        assert got.size == 0 or name == "prior_box" or not got.any()


def test_no_regions_no_steps_and_no_detections(device):
    t, fillers = anydnn.Topology(), [[-1, 0, 0, 0, 0, 0, 0]] * 6
    x, scores = t.input("x", X.shape), t.input("scores", (2, 160))
    t.output("regions", ops.roi_pooling(x, ROIS[:0], 3))
    t.output("state", ops.lstm(x[:, 0, :0, :6], W, R, None, np.ones((7, 2, 5))).hidden)
    t.output("rows", ops.detection_output(scores, scores, PRIORS, 4, 3, confidence_threshold=0.5))
    network = anydnn.Network(t, device=device)
    for nothing in (0, np.nan):
        got = network.run({"x": X, "scores": np.full((2, 160), nothing, np.float32)})
        assert got["rows"].tolist() == fillers
    assert got["regions"].shape == (0, 4, 3, 3)
    assert np.array_equal(got["state"], np.ones((7, 2, 5)))


def test_fillers():
    def filled(name="w", **options):
        topology = anydnn.Topology()
        topology.output("y", topology.variable(name, shape=(64, 12, 5, 5), **options))
        return anydnn.Network(topology, device="reference").read(name)

    assert np.array_equal(filled(), np.zeros((64, 12, 5, 5)))
    assert filled(filler="one", dtype="int8").tobytes() == b"\x01" * 19200
    xavier = filled(filler="xavier")
    assert xavier.dtype == np.float32
    assert np.quantile(xavier, [0, 0.25, 0.5, 1]) == pytest.approx([-0.1, -0.05, 0, 0.1], abs=2e-3)
    assert np.array_equal(xavier, filled(filler="xavier"))
    for other in (filled(filler="xavier", seed=1), filled("v", filler="xavier")):
        assert abs(np.corrcoef(xavier.ravel(), other.ravel())[0, 1]) < 0.03


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "either an array, or a shape"),
        ({"array": (3, 4), "filler": "one"}, "either an array, or a shape"),
        ({"shape": (3, "n")}, "whole numbers"),
        ({"shape": (3,), "filler": "he"}, "filler must be"),
        ({"shape": (3,), "filler": "xavier", "dtype": "int8"}, "makes floats"),
    ],
)
def test_fillers_are_checked(options, message):
    with pytest.raises(anydnn.ShapeError, match=f"mutable_data 'w': .*{message}"):
        anydnn.Topology().variable("w", **options)
