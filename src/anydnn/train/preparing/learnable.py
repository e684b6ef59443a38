"""Tells an ONNX graph's learnable weights from its constants.

What the exporter recorded counts first, then how a tensor is used, then what its values look like.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from enum import Enum, auto

import numpy as np
from onnx import ModelProto

from anydnn.onnx.reading.parsing import Body, Step
from anydnn.onnx.serving.model import Model
from anydnn.tensor.dtype import Array, is_float
from anydnn.train.preparing import formulas
from anydnn.train.preparing.flattening import Flattened, own_name
from anydnn.train.preparing.records import Record, records_of

_ANY = range(16)
_PRODUCTS = ("MatMul", "FusedMatMul", "Gemm", "Einsum")
_CONVOLUTIONS = ("Conv", "ConvTranspose", "FusedConv")
_LEARNED_INPUTS = {
    **dict.fromkeys(_PRODUCTS, _ANY),
    **dict.fromkeys((*_CONVOLUTIONS, "BatchNormalization"), (1, 2)),
    **dict.fromkeys(("LayerNormalization", "InstanceNormalization", "GroupNormalization"), (1, 2)),
    **dict.fromkeys(("RMSNormalization", "SimplifiedLayerNormalization", "PRelu"), (1,)),
    **dict.fromkeys(("BiasGelu", "FastGelu"), (1,)),
    **dict.fromkeys(("RNN", "GRU"), (1, 2, 3)),
    "LSTM": (1, 2, 3, 7),
    "DeformConv": (1, 3),
    "MultiHeadAttention": (3,),
    "GroupQueryAttention": (11, 14, 15),
    "MoE": range(2, 8),
    **dict.fromkeys(("CausalConvWithState", "LinearAttentionGate"), (1, 2)),
    "GatedRMSNorm": (1,),
    "SkipLayerNormalization": (2, 3, 4),
    "SkipSimplifiedLayerNormalization": (2, 3),
    "EmbedLayerNormalization": (2, 3, 4, 5, 6),
}
_QUANTISED_INPUTS = {
    **dict.fromkeys(("DequantizeLinear", "QuantizeLinear", "GatherBlockQuantized"), (0,)),
    **dict.fromkeys(("MatMulInteger", "MatMulIntegerToFloat"), (0, 1)),
    **dict.fromkeys(("ConvInteger", "DynamicQuantizeMatMul", "QAttention"), (1,)),
    **dict.fromkeys(("MatMulNBits", "MatMulBnb4"), (1,)),
    **dict.fromkeys(("QLinearMatMul", "QLinearAdd", "QLinearMul"), (0, 3)),
    "QLinearConv": (3, 8),
    "QGemm": (3, 6),
    "QMoE": (2, 5, 8),
    "DynamicQuantizeLSTM": (1, 2),
}
_QUANTISERS = ("QuantizeLinear", "DynamicQuantizeLinear", "DynamicQuantizeMatMul")
_SELECTING = ("Gather", "GatherND", "GatherElements")
_REARRANGING = (
    *("Identity", "Cast", "CastLike", "Transpose", "Reshape", "Flatten", "Squeeze", "Unsqueeze"),
    *("Expand", "Tile", "Slice", "Split", "Resize", "Pad", "Dropout", *_SELECTING),
)
# Roots and reciprocals are not among these: they are what a running variance goes through.
_REPARAMETRISING = ("Exp", "Neg", "Abs", "Relu", "Tanh", "Sigmoid", "Softplus", "Softmax", "Div")
_JOINING = ("Add", "Sum", "Mul", "Concat", "Where")
_ON_SHAPES = ("Shape", "Size")


class _Role(Enum):
    MATRIX = auto()
    KERNEL = auto()
    EMBEDDING = auto()
    PER_FEATURE = auto()
    """A layer's bias, or a normalisation's scale or shift."""
    JOINED = auto()
    """Added to, multiplied with or put beside features, as buffers often are too."""
    ON_SCORES = auto()
    """Joined to attention's scores."""


@dataclass(frozen=True)
class Findings:
    """Names inside subgraphs and functions carry their scopes."""

    tensors: Mapping[str, Array]
    learnable: list[str]
    statistics: set[str]
    quantised: list[str]
    left_out: dict[str, str]
    """Float tensors that stand where a weight might, or that are parameters, and why each stays."""


def with_gradients(graph: Flattened) -> set[str]:
    """The names that a gradient of the outputs reaches."""
    return graph.leading_to(graph.outputs, avoiding=(*_ON_SHAPES, *_QUANTISERS))


def after_the_last_layer(graph: Flattened) -> set[str]:
    """The names that lead to the logits through no further product."""
    logits = ["logits"] if "logits" in graph.outputs else graph.outputs[:1]
    return graph.leading_to(logits, avoiding=(*_ON_SHAPES, *_PRODUCTS, "MatMulNBits", "MatMulBnb4"))


def find_weights(model: Model, body: Body | None = None) -> Findings:
    """Which of the model's tensors a framework would have had as parameters.

    `body` is its graph, if training runs another form of that.
    """
    graph = Flattened(body or model.body)
    graph.tensors |= model.weights
    records = records_of(ModelProto.FromString(model.skeleton), map(own_name, graph.tensors))
    records |= dict.fromkeys(model.edition.fresh_weights, Record.PARAMETER)
    with np.errstate(all="ignore"):  # Masks hold infinities.
        uses = _Uses(graph, records)
    reached = graph.leading_to(graph.outputs, avoiding=_ON_SHAPES)
    cut_off = reached - with_gradients(graph)
    learnable, left_out = [], {}
    for name, array in graph.tensors.items():
        is_parameter = records.get(name) is Record.PARAMETER and name in reached
        if not _is_real(array) or name in uses.statistics or name in uses.quantised:
            continue
        if name in uses.learning or (is_parameter and name not in uses.refused):
            if name in cut_off:
                left_out[name] = "no gradient passes the quantisers after them"
            elif array.ndim == 0:
                left_out[name] = "they are single numbers with no axis"
            else:
                learnable.append(name)
        elif name in uses.refused:
            left_out[name] = uses.refused[name]
    quantised = [name for name in graph.tensors if name in uses.quantised]
    return Findings(graph.tensors, learnable, uses.statistics, quantised, left_out)


def _is_real(array: Array) -> bool:
    return is_float(array.dtype) and array.size > 0


def _objection(array: Array, role: _Role, record: Record | None) -> str | None:
    """Why a tensor that is used so does not learn."""
    is_joined = role in (_Role.JOINED, _Role.ON_SCORES)
    if record is Record.BUFFER:
        return "they are buffers"
    # Even in a parameter: Whisper, for one, keeps its own in one that needs no gradient.
    if role is not _Role.KERNEL and formulas.is_sinusoidal(array):
        return "they are tables of sines and cosines"
    if record is Record.PARAMETER:
        return None
    if role not in (_Role.MATRIX, _Role.KERNEL) and formulas.hides_scores(array):
        return "they hold masks"
    if record is Record.FROM_PARAMETERS:
        return None
    if (is_joined or role is _Role.EMBEDDING) and formulas.is_mask(array):
        return "they hold masks"
    if role is _Role.ON_SCORES and record is not Record.ATTRIBUTE and formulas.is_uniform(array):
        return "they hold masks"
    is_formula = (
        (record is Record.LITERAL and (is_joined or formulas.is_uniform(array)))
        or (is_joined and formulas.is_regular(array))
        or (role is _Role.KERNEL and array.ndim > 2 and formulas.is_fixed_filter(array))
        or (role is _Role.MATRIX and formulas.is_filter_bank(array))
    )
    return "they follow a formula" if is_formula else None


class _Uses:
    """One pass over the graph, which judges each tensor where it meets the data."""

    def __init__(self, graph: Flattened, records: Mapping[str, Record]) -> None:
        self.learning: set[str] = set()
        self.refused: dict[str, str] = {}
        self.statistics: set[str] = set()
        self.quantised: set[str] = set()
        self._tensors, self._records = graph.tensors, records
        self._origins = {name: {name} for name in graph.tensors}
        """For a value that is made of stored tensors, which ones."""
        self._data = set(graph.inputs)
        self._features: set[str] = set()
        """What has come through a layer. Arithmetic before the first layer is preprocessing."""
        self._widths: dict[str, bool] = {}
        """The results of linear layers, and whether each has a single feature."""
        self._scores: set[str] = set()
        self._unscaled: set[str] = set()
        """Quantised numbers and their scales, which a Mul is about to bring together."""
        self._positions: set[str] = set()
        waves = [step.inputs[0] for step in graph.steps if step.operator in ("Sin", "Cos")]
        self._angles = graph.leading_to(waves, through=(*_REARRANGING, *_PRODUCTS, "Mul", "Concat"))
        for step in graph.steps:
            if step.operator not in _ON_SHAPES:
                self._follow(step, self._visit(step))

    def _held(self, names: Iterable[str]) -> set[str]:
        return {origin for name in names for origin in self._origins.get(name, ())}

    def _visit(self, step: Step) -> bool:
        """Whether the step is a layer."""
        operator, inputs = step.operator, step.inputs
        if operator in _QUANTISED_INPUTS:
            places = _QUANTISED_INPUTS[operator]
            held = self._held(name for place, name in enumerate(inputs) if place in places)
            self.quantised |= (weights := {n for n in held if self._tensors[n].size > 1})
            return bool(weights)
        if operator in _LEARNED_INPUTS:
            return self._visit_layer(step)
        if operator in _SELECTING and inputs[1] in self._data:
            if self._judge(self._held(inputs[:1]), _Role.EMBEDDING):
                return True
        elif operator in _JOINING and not self._data.isdisjoint(inputs):
            return self._visit_join(step)
        self._pass_on(step)
        return False

    def _visit_layer(self, step: Step) -> bool:
        operator, inputs = step.operator, step.inputs
        if operator == "BatchNormalization":
            self.statistics |= self._held(inputs[3:])
        is_layer = "Normalization" in operator
        for place in filter(_LEARNED_INPUTS[operator].__contains__, range(len(inputs))):
            role, held = _Role.PER_FEATURE, self._held([inputs[place]])
            if operator in _CONVOLUTIONS and place == 1:
                role = _Role.KERNEL
            elif operator in _PRODUCTS and (operator, place) != ("Gemm", 2):
                # A stored input of a layer may be learned queries, or a grid of coordinates.
                is_input = place == 0 and self._data.isdisjoint(inputs) and self._held(inputs[1:2])
                role = _Role.JOINED if is_input else _Role.MATRIX
                self.quantised |= {name for name in held if self._tensors[name].itemsize == 1}
            if self._judge(held, role) and role in (_Role.KERNEL, _Role.MATRIX):
                shapes = (self._tensors[name].shape for name in held)
                axis = int(operator == "ConvTranspose")
                self._widths[step.outputs[0]] = any(
                    shape[axis:][:1] == (1,) if role is _Role.KERNEL else 1 in shape
                    for shape in shapes
                )
            is_layer |= not held.isdisjoint(self.learning) or not held.isdisjoint(self.quantised)
        if operator in _PRODUCTS and self._features.issuperset(inputs):
            self._scores.update(step.outputs)
        return is_layer

    def _visit_join(self, step: Step) -> bool:
        operator, inputs = step.operator, step.inputs
        held = {name for name in self._held(inputs) if self._tensors[name].ndim}
        if operator == "Mul" and not self._unscaled.isdisjoint(inputs):
            return False
        attributes = {name for name in held if self._records.get(name) is Record.ATTRIBUTE}
        if self._features.isdisjoint(inputs):
            # Preprocessing has a number for each channel. Positions and tokens have more.
            tables = {name for name in attributes if not formulas.is_vector(self._tensors[name])}
            return self._judge(tables, _Role.JOINED)
        widths = [self._widths[n] for n in inputs if n in self._widths and operator == "Add"]
        # One number is an epsilon or a factor, unless it is the bias of a layer of one feature.
        held = {n for n in held if self._tensors[n].size > 1 or any(widths) or n in attributes}
        biases = {name for name in held if widths and formulas.is_vector(self._tensors[name])}
        role = _Role.JOINED if self._scores.isdisjoint(inputs) else _Role.ON_SCORES
        return self._judge(biases, _Role.PER_FEATURE) | self._judge(held - biases, role)

    def _pass_on(self, step: Step) -> None:
        operator, inputs = step.operator, step.inputs
        held: set[str] = set()
        if operator in _REARRANGING or operator == "If":
            held = self._held(inputs[1:] if operator == "If" else inputs[:1])
        elif operator in _REPARAMETRISING and self._data.isdisjoint(inputs):
            held = self._held(inputs[:1])
        elif operator in _JOINING:
            held = self._held(inputs)
            if narrow := {n for n in held if self._tensors[n].dtype.name in ("int8", "uint8")}:
                held = narrow  # The rest are their scales.
            elif operator == "Mul" and not self._positions.isdisjoint(inputs):
                held = set()  # Slopes or rates.
        if held:
            self._origins.update(dict.fromkeys(step.outputs, held))

    def _judge(self, names: Iterable[str], role: _Role) -> bool:
        """Whether any of them learns."""
        learns = False
        for name in names:
            array, record = self._tensors[name], self._records.get(own_name(name))
            if not _is_real(array) or not array.ndim:
                continue
            if name in self._angles and formulas.is_monotonic(array):
                objection = None if record is Record.PARAMETER else "they are rates of rotation"
            else:
                objection = _objection(array, role, record)
            if objection:
                self.refused[name] = objection
            else:
                self.learning.add(name)
                learns = True
        return learns

    def _follow(self, step: Step, is_layer: bool) -> None:
        operator, inputs, outputs = step.operator, step.inputs, step.outputs
        if operator in ("CastLike", "Expand", "Reshape"):  # Of the second only the form counts.
            inputs = inputs[:1]
        if not self._data.isdisjoint(inputs) or is_layer:
            self._data.update(filter(None, outputs))
        if is_layer or not self._features.isdisjoint(inputs):
            self._features.update(filter(None, outputs))
        if operator == "Range" or not self._positions.isdisjoint(inputs):
            self._positions.update(name for name in outputs if name not in self._origins)
        if operator in (*_REARRANGING, "Add", "Mul", "Div", "Where") and self._scores & {*inputs}:
            self._scores.update(outputs)
        is_integer_layer = operator in ("MatMulInteger", "ConvInteger", "DynamicQuantizeLinear")
        if is_integer_layer or (operator == "Cast" and inputs[0] in self._unscaled):
            self._unscaled.update(outputs)
