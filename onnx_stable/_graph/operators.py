"""What is known of each operator: one row of traits, and the families that follow from them.

The referee's formulas are apart from this table, in `_truth`.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto

DOMAIN = "onnx_stable"
# tract and MNN ignore a node's domain, and would run their own Softplus for ours.
OP_PREFIX = "Stable"
STANDARD_DOMAINS = ("", "ai.onnx")
NEWEST_OPSET = 29  # the last opset whose operators were read when the rules were written
OLDEST_OPSET = 7  # before it, arithmetic broadcasts by attribute
STENCIL = "planned::Stencil"  # several elementwise nodes, until they are written
MADE_BY = "onnx-stable: "  # starts the doc_string of a node that a rule makes; only reports read it


class Layout(Enum):
    """How the elements of the result come from those of the inputs."""

    EACH = auto()  # from the element at the same place in the first input
    BROADCAST = auto()  # from those at the same place in all inputs
    ALONG = auto()  # in the first input's shape, from elements along an axis
    REDUCE = auto()
    RESHAPE = auto()  # all of the first input, in order
    SELECT = auto()  # each is an element of the first input
    SHAPE = auto()  # from the input's shape alone
    PRODUCT = auto()  # sums of products of the first two inputs; a third is added
    WINDOW = auto()
    NORM = auto()
    CONTROL = auto()
    OTHER = auto()


class Inside(Enum):
    """What a half-precision kernel may store in that type, besides its result."""

    SUM = auto()  # and the count that divides it
    SQUARES = auto()
    SCORES = auto()  # the products of queries and keys
    RUNNING = auto()  # a state that is rounded anew at each step


@dataclass(frozen=True)
class Op:
    layout: Layout = Layout.OTHER
    # f(c * x) = c ^ degree * f(x) for c > 0, where x is all the floating inputs together.
    degree: float | None = None
    range: tuple[float, float] | None = None  # of the result, whatever the inputs
    moves: bool = False  # it only moves values about, or puts zeros or a given value among them
    is_exact: bool = False  # floating point gives the true result
    decides: bool = False  # the result jumps: a comparison, an index or a whole number
    sums: bool = False  # it adds up many terms
    is_exponential: bool = False  # whatever its input is, it starts an exponential term
    levels_off: bool = False  # somewhere it is flat enough to round unequal inputs together
    keeps_small: bool = False  # near 0 it is a multiple of its input, and so has no more digits
    multiplies: bool = False  # it can leave the range of its type with no exponential before it
    is_heavy: bool = False  # it costs more than reading its input
    narrow_inputs: float = math.inf  # how many may be half precision; the rest are coordinates
    inside: Inside | None = None
    epsilon: float | None = None  # the default of a norm's attribute
    is_leftover: bool = False  # tf2onnx leaves it behind; no opset before 29 defines it


_UNIT, _FRACTION, _NONNEGATIVE = (-1.0, 1.0), (0.0, 1.0), (0.0, math.inf)
_EACH, _BROADCAST, _ALONG, _REDUCE = Layout.EACH, Layout.BROADCAST, Layout.ALONG, Layout.REDUCE

_ROWS = {
    "Identity": Op(_EACH, 1, moves=True, is_exact=True),
    "Abs Neg Relu Clip": Op(_EACH, 1, is_exact=True),
    "LeakyRelu": Op(_EACH, 1, keeps_small=True),
    "Sqrt": Op(_EACH, 0.5),
    "Reciprocal": Op(_EACH, -1),
    "Ceil Floor Round Not": Op(_EACH, is_exact=True, decides=True),
    "IsInf IsNaN": Op(_EACH, 0, is_exact=True, decides=True),
    "Sign": Op(_EACH, range=_UNIT, is_exact=True, decides=True),
    "Cast Acos Acosh Gelu Log Mish PRelu": Op(_EACH),
    "Asin Asinh Atanh Tan": Op(_EACH, keeps_small=True),
    "Atan Selu": Op(_EACH, levels_off=True, keeps_small=True),
    "Celu Elu": Op(_EACH, levels_off=True, is_exponential=True, keeps_small=True),
    "HardSwish Swish ThresholdedRelu": Op(_EACH),
    "Cos": Op(_EACH, range=_UNIT, levels_off=True),
    "Sin Softsign": Op(_EACH, range=_UNIT, keeps_small=True),
    "HardSigmoid": Op(_EACH, range=_FRACTION),
    "Exp": Op(_EACH, is_exponential=True),
    "Sinh": Op(_EACH, is_exponential=True, keeps_small=True),
    "Cosh": Op(_EACH, range=(1.0, math.inf), is_exponential=True),
    "Erf Tanh": Op(_EACH, range=_UNIT, is_exponential=True, keeps_small=True),
    "Sigmoid": Op(_EACH, range=_FRACTION, is_exponential=True),
    "Softplus": Op(_EACH, range=_NONNEGATIVE, is_exponential=True),
    "Erfc Expm1 SoftplusGrad": Op(_EACH, is_exponential=True, is_leftover=True),
    "Log1p ReciprocalGrad RsqrtGrad SigmoidGrad SqrtGrad TanhGrad": Op(_EACH, is_leftover=True),
    "Add Mean Sub Sum": Op(_BROADCAST, 1),
    "Max Min": Op(_BROADCAST, 1, is_exact=True),
    "Where": Op(_BROADCAST, 1, moves=True, is_exact=True),
    f"Div Mul {STENCIL}": Op(_BROADCAST),
    "Mod": Op(_BROADCAST, decides=True),
    "Pow": Op(_BROADCAST, multiplies=True),
    "And Or Xor": Op(_BROADCAST, is_exact=True),
    "Equal Greater GreaterOrEqual Less LessOrEqual": Op(_BROADCAST, 0, is_exact=True, decides=True),
    "CastLike": Op(_ALONG),
    "Dropout": Op(_ALONG, moves=True, narrow_inputs=1),
    "Trilu": Op(_ALONG, 1, moves=True, is_exact=True),
    "CumSum": Op(_ALONG, 1, sums=True, inside=Inside.RUNNING),
    "CumProd": Op(_ALONG, sums=True, multiplies=True, inside=Inside.RUNNING),
    "Softmax": Op(_ALONG, range=_FRACTION, sums=True, is_exponential=True),
    "LogSoftmax": Op(_ALONG, range=(-math.inf, 0.0), sums=True, levels_off=True),
    "ReduceMax ReduceMin": Op(_REDUCE, 1, is_exact=True),
    "ReduceSum": Op(_REDUCE, 1, sums=True),
    "ReduceMean": Op(_REDUCE, 1, sums=True, inside=Inside.SUM),
    "ReduceL1": Op(_REDUCE, 1, _NONNEGATIVE, sums=True),
    "ReduceL2": Op(_REDUCE, 1, _NONNEGATIVE, sums=True, inside=Inside.SQUARES),
    "ReduceSumSquare": Op(_REDUCE, 2, _NONNEGATIVE, sums=True),
    "ReduceLogSum": Op(_REDUCE, sums=True, inside=Inside.SUM),
    "ReduceLogSumExp": Op(_REDUCE, sums=True),
    "ReduceProd": Op(_REDUCE, sums=True, multiplies=True),
    "Flatten Reshape Squeeze Unsqueeze": Op(Layout.RESHAPE, 1, moves=True, is_exact=True),
    "Compress DepthToSpace Expand Gather GatherElements GatherND ReverseSequence Slice "
    "SpaceToDepth Split Tile Transpose": Op(Layout.SELECT, 1, moves=True, is_exact=True),
    "CenterCropPad Concat Pad Scatter ScatterElements ScatterND": Op(degree=1, moves=True),
    "EyeLike Shape Size": Op(Layout.SHAPE, is_exact=True),
    "ConstantOfShape": Op(is_exact=True),
    "ArgMax ArgMin": Op(degree=0, is_exact=True, decides=True),
    "TopK": Op(degree=1, is_exact=True, decides=True),
    "Hardmax NonMaxSuppression NonZero OneHot": Op(is_exact=True, decides=True, narrow_inputs=0),
    "MatMul Gemm Conv ConvTranspose Einsum com.microsoft::FusedMatMul": Op(
        Layout.PRODUCT, sums=True, is_heavy=True
    ),
    "Det": Op(sums=True, multiplies=True, is_heavy=True),
    "com.microsoft::MatMulNBits com.microsoft::FusedGemm com.microsoft::FusedConv": Op(
        sums=True, is_heavy=True
    ),
    "GRU LSTM RNN": Op(sums=True, is_heavy=True, inside=Inside.RUNNING),
    "Attention com.microsoft::Attention com.microsoft::MultiHeadAttention "
    "com.microsoft::GroupQueryAttention": Op(sums=True, is_heavy=True, inside=Inside.SCORES),
    "DFT STFT": Op(sums=True, is_heavy=True, narrow_inputs=0),
    "AveragePool GlobalAveragePool": Op(Layout.WINDOW, 1, sums=True),
    "MaxPool GlobalMaxPool": Op(Layout.WINDOW, 1, is_exact=True),
    "Resize Upsample": Op(Layout.WINDOW, narrow_inputs=1),
    "GridSample MaxRoiPool RoiAlign": Op(Layout.WINDOW, narrow_inputs=0),
    "BatchNormalization InstanceNormalization LayerNormalization RMSNormalization "
    "SimplifiedLayerNormalization": Op(Layout.NORM, sums=True, epsilon=1e-5),
    "GroupNormalization": Op(Layout.NORM, sums=True, inside=Inside.SUM, epsilon=1e-5),
    "com.microsoft::SkipLayerNormalization com.microsoft::SkipSimplifiedLayerNormalization": Op(
        Layout.NORM, sums=True, inside=Inside.SQUARES, epsilon=1e-12
    ),
    "LpNormalization": Op(Layout.NORM, sums=True),
    # Its function body adds a float32 epsilon.
    "MeanVarianceNormalization": Op(Layout.NORM, sums=True, narrow_inputs=0),
    "SoftmaxCrossEntropyLoss": Op(sums=True, inside=Inside.SUM),
    "QuantizeLinear DynamicQuantizeLinear": Op(decides=True, narrow_inputs=0),
    "QLinearConv QLinearMatMul": Op(decides=True, is_heavy=True, narrow_inputs=0),
    "DequantizeLinear": Op(),
    "Range": Op(narrow_inputs=0),
    "If Loop Scan": Op(Layout.CONTROL, narrow_inputs=0),
}
OPS = {name: op for names, op in _ROWS.items() for name in names.split()}
_UNKNOWN = Op()


def traits(op: str) -> Op:
    return OPS.get(op, _UNKNOWN)


def family(test: Callable[[Op], object]) -> frozenset[str]:
    return frozenset(name for name, op in OPS.items() if test(op))


def _laid_out(*layouts: Layout) -> frozenset[str]:
    return family(lambda op: op.layout in layouts)


SAME_SHAPE, BROADCASTING = _laid_out(_EACH, _ALONG), _laid_out(_BROADCAST)
POINTWISE, REDUCING = _laid_out(_EACH, _BROADCAST), _laid_out(_REDUCE)
RESHAPING, SELECTING = _laid_out(Layout.RESHAPE), _laid_out(Layout.RESHAPE, Layout.SELECT)
SHAPE_ONLY, CONTROL_FLOW = _laid_out(Layout.SHAPE), _laid_out(Layout.CONTROL)
PRODUCTS, NORMS = _laid_out(Layout.PRODUCT), _laid_out(Layout.NORM)
MOVING = family(lambda op: op.moves)
EXPONENTIAL = family(lambda op: op.is_exponential)
ELUS = family(lambda op: op.is_exponential and op.levels_off)
MULTIPLYING = family(lambda op: op.multiplies)
KEEPING_SMALL = family(lambda op: op.keeps_small)
LEFTOVERS = family(lambda op: op.is_leftover)
COMPARING = family(lambda op: op.layout is _BROADCAST and op.degree == 0)
RANKING = frozenset(["ArgMax", "ArgMin", "Hardmax", "TopK"])
ORDERING = COMPARING | RANKING | {"Sign"}  # their results depend only on which value is larger
CASTING = frozenset(["Cast", "CastLike"])
VIEWS = RESHAPING | CASTING | {"Expand", "Transpose", "Neg"}
SCALING = SELECTING | CASTING | {"Abs", "Div", "Mul", "Neg"}  # they keep a relative error
ADDITIONS = ("Add", "Sub", "Sum")
ARITHMETIC = frozenset([*ADDITIONS, "Mul", "Div", "Max", "Min", "Clip"])
NORMALISING = frozenset(["LogSoftmax", "Softmax"])
SUMS = frozenset(["ReduceSum", "ReduceMean"])
CONTRACTIONS = frozenset(["MatMul", "Einsum", "Gemm"])
# onnxruntime's CPU provider runs a float16 chain of these in float32, with no rounding between.
CHAINED = (POINTWISE - CASTING) | REDUCING | SELECTING | {"Concat", "CumSum", "Softmax", "Trilu"}


def is_quantised(op: str) -> bool:
    return any(word in op for word in ("uantize", "QLinear", "QGemm", "Integer", "NBits"))
