"""Scales, bounds and sequences that change from run to run make no new programs."""

import numpy as np
import pytest

import anydnn
from tests.support.onnx_helpers import assert_same, ints, normal, onnxruntime_session, parse


def programs_for(proto, feeds, device, tolerance=1e-5):
    model, session = anydnn.load(proto, device=device), onnxruntime_session(proto)
    for feed in feeds:
        for mine, theirs in zip(model.run(feed).values(), session.run(None, feed), strict=True):
            lists = (x if isinstance(theirs, list) else [x] for x in (mine, theirs))
            assert_same(*lists, tolerance)
    return model.stats.compilations


SCALES = [(2, 2), (1.5, 3), (0.7, 0.7), (1, 2), (1.01, 1.01), (2.3, 1), (1, 1), (0.1, 0.5)]
SCALES += [(1.2345678, 0.7654321), (4, 0.25), (0.05, 1.7)]


def resizing(attributes, opset=21):
    inputs = "x, , scales" if opset > 10 else "x, scales"
    body = f"y = Resize <{attributes}> ({inputs})"
    return parse(
        f"g (float[1, 2, 10, 12] x, float[4] scales) => (float[1, 2, h, w] y) {{ {body} }}", opset
    )


def scaled_by(*scales):
    return {"x": normal(1, 2, 10, 12), "scales": np.array([1, 1, *scales], np.float32)}


@pytest.mark.parametrize(
    ("mode", "transformation"),
    [
        ("nearest", "asymmetric"),
        ("linear", "half_pixel"),
        ("linear", "align_corners"),
        ("cubic", "pytorch_half_pixel"),
    ],
)
def test_one_program_serves_every_scale(device, mode, transformation):
    proto = resizing(f'mode = "{mode}", coordinate_transformation_mode = "{transformation}"')
    assert programs_for(proto, [scaled_by(*pair) for pair in SCALES], device, 1e-4) == 1


@pytest.mark.parametrize(("attributes", "opset"), [("antialias = 1, ", 21), ("", 10)])
def test_other_forms_of_resize_need_a_few_programs(device, attributes, opset):
    feeds = [scaled_by(s, s) for s in (2, 0.5, 1.5, 0.25, 3, 0.75, 1, 2.5, 0.6, 1.25)]
    assert programs_for(resizing(attributes + 'mode = "linear"', opset), feeds, device, 1e-4) <= 2


def cropping(mode):
    attributes = f"""mode = "{mode}", coordinate_transformation_mode = "tf_crop_and_resize",
        extrapolation_value = 7.0"""
    body = f"y = Resize <{attributes}> (x, roi, , sizes)"
    graph = f"g (float[1, 2, 10, 12] x, float[8] roi) => (float[1, 2, 5, 7] y) {{ {body} }}"
    return parse(graph, sizes=ints(1, 2, 5, 7))


def cropped_to(top, left, bottom, right):
    roi = np.float32([0, 0, top, left, 1, 1, bottom, right])
    return {"x": normal(1, 2, 10, 12), "roi": roi}


@pytest.mark.parametrize("mode", ["nearest", "linear"])
def test_one_program_serves_every_region(device, mode):
    regions = [(0.1, 0.2, 0.7, 0.9), (0, 0.25, 1, 1), (-0.3, -0.0, 1.4, 0.6), (0.9, 1, 0.2, 0.1)]
    regions += [(1e-9, 0.4, 0.4, 0.4), *np.random.default_rng(0).uniform(-0.2, 1.2, (6, 4))]
    assert programs_for(cropping(mode), [cropped_to(*x) for x in regions], device, 1e-4) == 1


@pytest.mark.parametrize("bound", [np.nan, -np.inf, 1e30])
def test_a_region_that_changes_to_a_bad_one_is_refused(device, bound):
    model = anydnn.load(cropping("linear"), device=device)
    model.run(cropped_to(0.1, 0.2, 0.7, 0.9))
    with pytest.raises(anydnn.ShapeError, match="must lie within"):
        model.run(cropped_to(0.1, bound, 0.7, 0.9))


def test_a_scale_that_changes_to_one_reads_no_neighbours(device):
    model = anydnn.load(resizing('mode = "cubic"'), device=device)
    model.run(feed := scaled_by(2, 2))
    feed = scaled_by(1, 2)
    feed["x"][0, 0, 4, 4] = np.nan
    assert np.isnan(model.run(feed)["y"]).any((0, 1, 3)).tolist() == [n == 4 for n in range(10)]


@pytest.mark.parametrize("scale", [0, -1, np.nan, np.inf])
def test_a_scale_that_changes_to_a_bad_one_is_refused(device, scale):
    model = anydnn.load(resizing('mode = "nearest"'), device=device)
    model.run(scaled_by(2, 2))
    with pytest.raises(anydnn.ShapeError, match="must be positive"):
        model.run(scaled_by(scale, 2))


def test_scales_made_from_shapes_make_no_programs(device):
    proto = parse("""g (float[1, 1, n] x, float[1, 1, m] like) => (float[1, 1, k] y) {
        old = Shape(x) new = Shape(like) a = Cast <to = 1> (new) b = Cast <to = 1> (old)
        scales = Div(a, b) y = Resize <mode = "linear"> (x, , scales) }""")
    pairs = [(4, 8), (5, 7), (6, 13), (9, 3), (7, 7), (11, 23), (3, 10), (12, 5), (10, 7), (8, 9)]
    feeds = [{"x": normal(1, 1, n), "like": normal(1, 1, m)} for n, m in pairs]
    assert programs_for(proto, feeds, device) == 2


@pytest.mark.parametrize("step", [1, 2, -1, -3])
def test_one_program_serves_every_bound_of_a_slice(device, step):
    graph = """g (float[3, 7] x, int64[1] starts, int64[1] ends) => (float[3, n] y) {
        part = Slice(x, starts, ends, axes, steps) y = Neg(part) }"""
    bounds = [1, 5, 0, -1, -4, 6, 7, 8, 100, -7, -8, -100, 2**31 - 1, 2**63 - 1, -(2**63)]
    feeds = [
        {"x": normal(3, 7), "starts": ints(a), "ends": ints(b)} for a in bounds for b in bounds
    ]
    assert programs_for(parse(graph, axes=ints(1), steps=ints(step)), feeds, device) == 1


@pytest.mark.parametrize("lengths", [(3, 5, 30, 12, 1), (30, 20, 5, 12, 1)])
@pytest.mark.parametrize(("start", "end"), [(0, 12), (-12, 2**63 - 1), (12, 2**31 - 1), (0, -12)])
def test_a_length_on_either_side_of_a_bound_makes_no_program(device, start, end, lengths):
    graph = "g (float[n, 2] x) => (float[m, 2] y) { part = Slice(x, starts, ends) y = Neg(part) }"
    feeds = [{"x": normal(n, 2)} for n in lengths]
    assert programs_for(parse(graph, starts=ints(start), ends=ints(end)), feeds, device) == 2


LENGTHS = [3, 5, 2, 8, 4, 11, 6, 7, 1, 9]
SHAPES = {
    "alike": lambda n: (2, 3, 4),
    "first": lambda n: (1 + n * 7 % 4, 3, 4),
    "middle": lambda n: (2, (2 + n * 5) % 4, 4),
}
SEQUENCE = "seq(float[a, b, 4])"


def sequences(shape_of, lengths=LENGTHS):
    return [
        {"s": [normal(*shape_of(n)) + n + length for n in range(length)], "x": normal(2, 3, 4)}
        for length in lengths
    ]


def over_a_sequence(outputs, body):
    graph = f"g ({SEQUENCE} s, float[2, 3, 4] x) => ({outputs}) {{ {body} }}"
    return parse(graph, first=np.array(0), last=np.array(-1), yes=np.array(True))


@pytest.mark.parametrize(("shapes", "axis"), [("alike", -1), ("first", 0), ("middle", 1)])
def test_ten_lengths_of_a_sequence_need_three_programs(device, shapes, axis):
    outputs = f"float[p, q, r] y, int64 n, float[c, d, 4] end, {SEQUENCE} more, {SEQUENCE} fewer"
    body = f"""y = ConcatFromSequence <axis = {axis}> (s) n = SequenceLength(s)
        end = SequenceAt(s, last) front = SequenceInsert(s, x, first)
        more = SequenceInsert(front, x) fewer = SequenceErase(s, first)"""
    feeds = sequences(SHAPES[shapes])
    assert programs_for(over_a_sequence(outputs, body), feeds, device, 0) <= 3


def test_loops_over_a_sequence_serve_every_length(device):
    outputs = f"{SEQUENCE} mapped, float[2, 3, 4] total, float[2, n, 3, 4] stacked"
    body = """mapped = SequenceMap <body = f (float[2, 3, 4] e, float[2, 3, 4] k)
            => (float[2, 3, 4] o) { o = Mul(e, k) }> (s, x)
        n = SequenceLength(s)
        total = Loop <body = f (int64 i, bool c, float[2, 3, 4] t) => (bool d, float[2, 3, 4] u)
            { d = Identity(c) e = SequenceAt(s, i) u = Sub(e, t) }> (n, yes, x)
        stacked = ConcatFromSequence <axis = 1, new_axis = 1> (mapped)"""
    assert programs_for(over_a_sequence(outputs, body), sequences(SHAPES["alike"]), device) == 2


def carrying_a_sequence(start, step, trips="n"):
    """`step` makes `longer` of `list` and of `e`, the next element of the carried input."""
    body = f"""n = SequenceLength(s) {start}
        total, same, grown = Loop <body = f (int64 i, bool c, float[2, 3, 4] t, {SEQUENCE} given,
                {SEQUENCE} list) => (bool d, float[2, 3, 4] u, {SEQUENCE} passed, {SEQUENCE} longer)
            {{ one = Constant <value = int64 {{1}}> () next = Add(i, one) d = Less(next, n)
            passed = Identity(given) e = SequenceAt(given, i) u = Sub(e, t) {step} }}>
            ({trips}, yes, x, s, start)
        y = ConcatFromSequence <axis = 0> (grown)"""
    outputs = f"float[2, 3, 4] total, {SEQUENCE} same, {SEQUENCE} grown, float[p, 3, 4] y"
    return over_a_sequence(outputs, body)


@pytest.mark.parametrize(
    ("start", "trips"),
    [("SequenceEmpty()", "n"), ("SequenceConstruct(x, x)", '""'), ("Identity(s)", "n")],
)
def test_a_loop_that_appends_to_a_sequence_serves_every_length(device, start, trips):
    proto = carrying_a_sequence(f"start = {start}", "longer = SequenceInsert(list, u)", trips)
    assert programs_for(proto, sequences(SHAPES["alike"], (2, 3, 7, 1, 5, 4)), device) == 2


@pytest.mark.parametrize(
    "step",
    [
        "longer = SequenceInsert(list, u, first)",
        "before = SequenceAt(list, last) v = Add(before, u) longer = SequenceInsert(list, v)",
        "half = SequenceInsert(list, u) longer = SequenceInsert(half, e)",
        "longer = SequenceConstruct(u)",
    ],
)
def test_a_loop_that_does_more_with_a_sequence_is_right(device, step):
    proto = carrying_a_sequence("start = SequenceConstruct(x)", step)
    programs_for(proto, sequences(SHAPES["alike"], (1, 3, 2)), device)


def test_sequences_that_need_a_program_of_their_own_are_right(device):
    body = "mapped = SequenceMap <body = f (float[] e) => (float[] o) { o = Neg(e) }> (s)"
    proto = parse(f"g (seq(float[]) s) => (seq(float[]) mapped) {{ {body} }}")
    shapes = [[(2,)], [(3,), (3,)], [(1, 2), (3, 1)], [(2, 2), (1, 3)], [(2,), (2, 2)], [(), ()]]
    feeds = [{"s": [normal(*shape) for shape in each]} for each in shapes]
    programs_for(proto, feeds, device, 0)
    model = anydnn.load(proto, device=device)
    assert [len(model(each)) for each in (feeds[0]["s"], feeds[1]["s"], [])] == [1, 2, 0]


@pytest.mark.parametrize("shapes", ["alike", "first"])
def test_a_position_in_a_sequence_may_change(device, shapes):
    proto = parse(f"g ({SEQUENCE} s, int64 i) => (float[c, d, 4] y) {{ y = SequenceAt(s, i) }}")
    lists = [feed["s"] for feed in sequences(SHAPES[shapes], [3, 5, 4])]
    feeds = [{"s": s, "i": np.array(i)} for s in lists for i in range(-len(s), len(s))]
    assert programs_for(proto, feeds, device, 0) <= 3
    model = anydnn.load(proto, device=device)
    for s in lists:
        with pytest.raises(anydnn.InputError, match="SequenceAt"):
            model(s, np.array(len(s)))
