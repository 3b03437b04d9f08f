"""Reads a tensor as a term: one small function per operator."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator

from onnx_stable._analysis.facts import length_along
from onnx_stable._analysis.idioms import (
    as_log_of_increment,
    as_prefix_sums,
    clip_limits,
    differ_by_a_move,
    without_casts,
    without_moves,
)
from onnx_stable._analysis.recurrences import is_running_product
from onnx_stable._analysis.safeguards import is_safeguarded
from onnx_stable._build.builder import builder_of
from onnx_stable._build.forms import wide
from onnx_stable._graph import dims
from onnx_stable._graph.constants import is_fixed, split_constant, uniform
from onnx_stable._graph.dims import Axes
from onnx_stable._graph.dtypes import FLOAT16, FLOATS, is_float
from onnx_stable._graph.memo import Unsupported, memoized
from onnx_stable._graph.operators import (
    ADDITIONS,
    BROADCASTING,
    CASTING,
    ELUS,
    EXPONENTIAL,
    RESHAPING,
    SAME_SHAPE,
    SUMS,
)
from onnx_stable._graph.shapes import (
    keeps_dims,
    rank_of,
    reduction_axes,
    shape_held_by,
    shape_of,
    shape_source,
    softmax_axes,
)
from onnx_stable._graph.values import Value
from onnx_stable.rewriters.algebra import contractions
from onnx_stable.rewriters.algebra.cancelling import divides_by_its_own_part
from onnx_stable.rewriters.algebra.elus import stands_for_an_exponential
from onnx_stable.rewriters.algebra.identities import add, logistic, reduce, simplify
from onnx_stable.rewriters.algebra.limits import limited, limited_below_zero, magnitude
from onnx_stable.rewriters.algebra.log_shares import with_its_shares
from onnx_stable.rewriters.algebra.moves import AsIn, move_of
from onnx_stable.rewriters.algebra.parts import as_odds
from onnx_stable.rewriters.algebra.reach import Degree, peaks_along, reach
from onnx_stable.rewriters.algebra.rectifiers import hides_a_lost_sign
from onnx_stable.rewriters.algebra.reshaping import as_two_of_a_kind, moved, through_unit_axes
from onnx_stable.rewriters.algebra.terms import (
    Carried,
    Choice,
    Cumulative,
    Extent,
    Far,
    Group,
    Logistic,
    Magnitude,
    Moved,
    Normal,
    Plain,
    Reduced,
    Softmax,
    Softplus,
    Sum,
    Term,
    exp_of,
    exponential,
    plain,
    power_of_e,
)
from onnx_stable.rewriters.spellings import multiple, sums

Reader = Callable[[Value], Term | None]
_READERS: dict[str, Reader] = {}
# TensorFlow's gradients from a result y: each is upstream * factor * y ^ power.
INVERSE_GRADIENTS = {"ReciprocalGrad": (-1, 2), "RsqrtGrad": (-0.5, 3), "SqrtGrad": (0.5, -1)}
LOGARITHMS = ("Log", "Log1p", "ReduceLogSum")
_ODD = ("Tanh", "Erf")  # plain, until a constant is added
_HIGHEST_SIGNED_POWER = 16
_FEW_FACTORS = 3  # their product is no more of a hazard than any other arithmetic


def _reads(*ops: str) -> Callable[[Reader], Reader]:
    def register(reader: Reader) -> Reader:
        _READERS.update(dict.fromkeys(ops, reader))
        return reader

    return register


@memoized
def follows_exponential(value: Value) -> bool:
    """The quick test: is there a path to this value from an Exp or its kin that can be read?"""
    if is_safeguarded(value):
        return False
    if value.op in ELUS:
        return stands_for_an_exponential(value)
    if value.op in EXPONENTIAL or (value.op == "Pow" and _constant_base(value)):
        return is_float(value)
    if not is_float(value):
        return False
    if (value.op in wide.OPERATORS and _is_far(value)) or is_running_product(value):
        return True
    if value.op in _READERS:
        return any(map(follows_exponential, value.inputs))
    found = move_of(value)
    return found is not None and any(each and follows_exponential(each) for each in found[1])


def _is_far(value: Value) -> bool:
    base = value.inputs[0]
    if value.op == "Pow":
        count = uniform(value.inputs[1]) if not is_safeguarded(base) else 0
    else:
        is_of_sizes = base.op == "Cast" and base.inputs[0].dtype not in FLOATS
        axes = Axes((-1,)) if value.op == "Det" else reduction_axes(value)
        count = 0 if is_of_sizes else length_along(shape_of(base), axes)
    is_long = count is None or _FEW_FACTORS < abs(count) < math.inf
    return is_long and builder_of(value).has("Where") and not is_fixed(base)


@memoized
def read(value: Value) -> Term:
    if follows_exponential(value):
        if is_running_product(value):
            return Carried.term(value.graph, value, whole)
        try:
            term = _READERS.get(value.op, _move)(value)
            if term is not None:
                return simplify(term)
            if value.op in wide.OPERATORS and _is_far(value):
                return Far.term(value.graph, value)
        except Unsupported:
            pass
    number = uniform(value)
    if number is not None and math.isfinite(number):
        return Term(value.graph, number)
    if value.op == "Neg":
        return -read(value.inputs[0])
    if value.op == "Mul" and (split := split_constant(value)) and abs(split[0]) == 1:
        return read(split[1]) * split[0]
    return plain(value)


def is_read_through(value: Value) -> bool:
    """Is the value part of an exponential term, rather than one of its plain inputs?"""
    return follows_exponential(value) and (
        value.op in ("Log", *_ODD, *ELUS) or read(value) != plain(value)
    )


def filled(term: Term, like: Value) -> Term:
    """The term, broadcast to the shape of the value that it was read from."""
    if shape_source(like) in _shape_sources(term):  # the usual case needs no shape inference
        return term
    have, sizes = term.shape, []
    if dims.covers(have, shape_of(like)):
        return term
    waiting, seen = [like], {like}
    while waiting:
        value = waiting.pop()
        if dims.covers(have, shape_of(value)):
            continue
        sources: tuple[Value, ...] = ()
        if value.op in BROADCASTING and (value is like or follows_exponential(value)):
            sources = value.inputs
        elif value.op in SAME_SHAPE:
            sources = value.inputs[:1]
        elif value.op == "Expand":
            sources = value.inputs[:1]
            sizes.append(value.inputs[1])
            have = dims.broadcast(have, shape_held_by(value.inputs[1]))
        else:
            sizes.append(builder_of(value).shape(value))
            have = dims.broadcast(have, shape_of(value))
        waiting += [source for source in sources if source not in seen]
        seen.update(sources)
    return term * Extent.term(term.graph, tuple(sizes), have)


def _shape_sources(term: Term) -> list[Value]:
    """Some values that the term is sure to be as large as."""
    inner = term.sole.operands[0] if isinstance(term.sole, Logistic | Softmax) else term
    return [shape_source(value) for value, _ in inner.exponent]


def whole(value: Value) -> Term:
    return filled(read(value), value)


def log_argument(root: Value) -> Term | None:
    """What a logarithm is taken of, if there is an exponential in it."""
    if root.op not in LOGARITHMS or not follows_exponential(root.inputs[0]):
        return None
    try:
        term = summed(root) if root.op == "ReduceLogSum" else read(root.inputs[0])
        if root.op == "Log1p":
            term = add([with_its_shares(term, whole), Term(root.graph)])
    except Unsupported:
        return None
    return (as_odds(term) or term) if term.is_exponential else None


def _one(value: Value) -> Term:
    return Term(value.graph)


def _if_exponential(term: Term, *operands: Term) -> Term | None:
    """Arithmetic on ordinary tensors alone is left as the model has it."""
    return term if any(operand.is_exponential for operand in operands) else None


def _settled(value: Value) -> Term:
    """An operand of a sum or matrix product: here a faint trace of an exponential ends."""
    term = read(value)
    if term.is_exponential and reach(term).worst is not Degree.BADLY:
        is_signed = reach(term).worst and not term.unit.is_nonnegative
        if is_signed or any(isinstance(atom, Far) for atom, _ in term.factors):
            return plain(value)
    return term


@_reads("Exp")
def _exp(value: Value) -> Term:
    return exp_of(value.inputs[0])


@_reads("Expm1")
def _expm1(value: Value) -> Term:
    return add([with_its_shares(exp_of(value.inputs[0]), whole), -_one(value)])


@_reads("Cosh", "Sinh")
def _hyperbolic(value: Value) -> Term:
    growth = exp_of(value.inputs[0])
    return add([growth, growth**-1 * (1 if value.op == "Cosh" else -1)]) * 0.5


@_reads("Sigmoid")
def _sigmoid(value: Value) -> Term:
    return logistic(exp_of(value.inputs[0]))


@_reads("Erfc")
def _erfc(value: Value) -> Term:
    return Normal.term(value.graph, exponential(value.graph, ((value.inputs[0], -1.0),))) * 2


@_reads("Softmax")
def _softmax(value: Value) -> Term:
    weights = power_of_e(value.inputs[0])
    return Softmax.term(value.graph, weights, softmax_axes(value), False)


@_reads("Softplus")
def _softplus(value: Value) -> Term:
    return Softplus.term(value.graph, exp_of(value.inputs[0]))


@_reads("Log", "Log1p")
def _log(value: Value) -> Term | None:
    argument = read(value.inputs[0])
    if value.op == "Log1p":
        argument = add([argument, _one(value)])
    match argument.sole if argument.coefficient == 1 else None:
        case Sum((one, odds)) if one == _one(value) and not odds.factors and odds.coefficient == 1:
            return Softplus.term(value.graph, odds)
        case Logistic(odds):
            return -Softplus.term(value.graph, odds**-1)
    return None


@_reads("SigmoidGrad")
def _sigmoid_grad(value: Value) -> Term | None:
    y, upstream = map(read, value.inputs)
    return _if_exponential(upstream * y * add([_one(value), -y]), y)


@_reads("TanhGrad")
def _tanh_grad(value: Value) -> Term | None:
    y = without_casts(value.inputs[0])
    if y.op != "Tanh":
        return None
    growth = exp_of(y.inputs[0])
    return read(value.inputs[1]) * logistic(growth**2) * logistic(growth**-2) * 4


@_reads(*INVERSE_GRADIENTS)
def _power_grad(value: Value) -> Term | None:
    (y, upstream), (factor, power) = map(read, value.inputs), INVERSE_GRADIENTS[value.op]
    return _if_exponential(upstream * y**power * factor, y, upstream)


@_reads("SoftplusGrad")
def _softplus_grad(value: Value) -> Term:
    return read(value.inputs[0]) * logistic(exp_of(value.inputs[1]))


@_reads(*CASTING, "Expand", "Dropout")
def _unchanged(value: Value) -> Term | None:
    if value.op == "Dropout" and (value.index or is_training(value)):
        return None
    term = read(value.inputs[0])
    return _if_exponential(term, term)


def is_training(dropout: Value) -> bool:
    mode = dropout.optional_input(2)
    return mode is not None and uniform(mode) != 0


@_reads("Neg")
def _neg(value: Value) -> Term:
    return -read(value.inputs[0])


def _is_odd(value: Value) -> bool:
    return without_moves(value).op in _ODD


@_reads("Mul", "Div")
def _product(value: Value) -> Term | None:
    a, b = map(read, value.inputs)
    if not a.coefficient or not b.coefficient or hides_a_lost_sign(value, read):
        return None
    if value.op == "Mul" and not (a.is_exponential or b.is_exponential):
        scaled_tanh = a.is_constant != b.is_constant  # 0.5 * tanh(x), on its way to + 0.5
        return a * b if scaled_tanh and any(map(_is_odd, value.inputs)) else None
    if b.is_constant and _is_odd(value.inputs[0]):
        return a / b
    b = b if value.op == "Mul" else b**-1
    return _if_exponential(math.prod(_cancelled_weights(a, b), start=a * b), a, b)


def _cancelled_weights(a: Term, b: Term) -> Iterator[Term]:
    """w / w, for each plain w that their product loses. A mask makes it 0 / 0, which is not 1."""
    for atom, power in a.factors:
        if isinstance(atom, Plain) and b.power_of(atom) == -power and not is_fixed(atom.value):
            yield Magnitude.term(a.graph, Group.term(a.graph, atom.as_term()) / atom.as_term())


def _constant_base(power: Value) -> float | None:
    """As in 2 ^ x. Larger bases are the frequencies of position encodings, which stay in range."""
    base = uniform(power.inputs[0]) if is_float(power.inputs[1]) else None
    return base if base and 0 < base <= 10 and base != 1 else None


@_reads("Reciprocal", "Sqrt", "Pow")
def _power(value: Value) -> Term | None:
    if value.op == "Pow" and (number := _constant_base(value)):
        return exp_of(value.inputs[1]) ** math.log(number)
    base = read(value.inputs[0])
    power = uniform(value.inputs[1]) if value.op == "Pow" else -1 if value.op != "Sqrt" else 0.5
    if not power or not math.isfinite(power) or not base.is_exponential:
        return None
    if not base.is_nonnegative and abs(power) > _HIGHEST_SIGNED_POWER:
        return None
    if abs(power) > 2 and divides_by_its_own_part(base):
        # Raised apart, what cancels would round that many times as much.
        base = Group.term(value.graph, base.unit) * base.coefficient
    return base**power


def raised_probability(atom: Far) -> Term | None:
    """p, for p ^ t with a tensor t and a p that is one exponential, sigmoid or softmax."""
    term = whole(atom.value.inputs[0]) if atom.value.op == "Pow" else None
    is_bare = term and (not term.factors or isinstance(term.sole, Logistic | Softmax))
    return term if term and is_bare and term.is_exponential and term.is_nonnegative else None


@_reads("Abs")
def _abs(value: Value) -> Term | None:
    term = read(value.inputs[0])
    return _if_exponential(magnitude(term), term)


def _is_flat(term: Term) -> bool:
    """It holds a long product, and no exponential; or it is a constant."""
    atoms = [atom for atom, _ in term.factors if atom.is_exponential]
    is_product = bool(atoms) and all(isinstance(atom, Far) for atom in atoms)
    return term.is_constant or (is_product and not term.exponent)


def is_mirrored(value: Value) -> bool:
    """Does it compare a * b with transpose(a) * b? The two are equal wherever a stays in place."""
    a, b = value.inputs
    is_alike = a.op in ("Mul", "Div") and a is not b and differ_by_a_move(a, b)
    return is_alike and (follows_exponential(a) or a.dtype == FLOAT16)


def undone(total: Value) -> Term | None:
    """1 - (1 - y) and (1 - y) + y, whose inner difference would read as an atom that hides y."""
    if not any(x.op in ("Add", "Sub") and split_constant(x) for x in total.inputs):
        return None
    for constant, parts, _ in sums(multiple(total))[1:]:
        if constant and not parts:
            return Term(total.graph, constant)
        if not constant and len(parts) == 1 and not parts[0][1].moves and split_constant(total):
            return read(parts[0][1].core) * parts[0][0]
    return None


@_reads(*ADDITIONS, "Mean")
def _sum(value: Value) -> Term | None:
    if value.op == "Sub" and (is_mirrored(value) or as_log_of_increment(value)):
        return None  # taken apart, the two would no longer cancel
    if (own := undone(value)) is not None:
        return _if_exponential(own, own)
    is_huge = any(reach(read(each)).large is Degree.BADLY for each in value.inputs)
    terms = [read(x) if is_huge and reach(read(x)).large else _settled(x) for x in value.inputs]
    if any(term.is_constant and term.coefficient for term in terms) and all(map(_is_flat, terms)):
        return None  # what 1 - prod(x) loses is lost in x, where a pattern looks for it
    if value.op == "Sub":
        terms[1] = -terms[1]
    if len({term.coefficient > 0 for term in terms}) > 1:
        terms = as_two_of_a_kind([with_its_shares(term, whole) for term in terms])
    total = add(terms) * (1 / len(terms) if value.op == "Mean" else 1)
    return _if_exponential(total, total, *terms)


@_reads("Where")
def _where(value: Value) -> Term | None:
    condition, a, b = value.inputs
    terms = read(a), read(b)
    if hides_a_lost_sign(value, read):
        return None
    return _if_exponential(Choice.term(value.graph, condition, terms), *terms)


@_reads("Max", "Min", "Clip", "Relu")
def _extreme(value: Value) -> Term | None:
    steps: list[tuple[str, Value | float]] = [("Max", 0.0)]
    first = value.inputs[0]
    if value.op == "Clip":
        steps = [*zip(("Max", "Min"), clip_limits(value), strict=True)]
    elif value.op != "Relu":
        first = max(value.inputs, key=lambda x: read(x).is_exponential and read(x).is_nonnegative)
        steps = [(value.op, each) for each in value.inputs if each is not first]
    term = read(first)
    if not term.is_exponential or not term.is_nonnegative:
        return limited_below_zero(term, steps)
    for op, limit in steps:
        term = limited(op, term, limit, read)
    return term


@_reads(*("ReduceSum", "ReduceMean", "ReduceL1", "ReduceL2", "ReduceSumSquare"))
def _total(value: Value) -> Term | None:
    if not (inner := read(value.inputs[0])).is_exponential:
        return None
    # Even over one element, the sum is what shows that exp(x - max) stays in range.
    seen = value.op in SUMS and _same_but_for_unit_axes(value)
    if seen and (inner.factors or not peaks_along(inner, reduction_axes(value))):
        return seen
    total = summed(value)
    return total**0.5 if value.op == "ReduceL2" else total


def summed(value: Value) -> Term:
    """The sum or mean inside one of the reductions that add."""
    source = value.inputs[0]
    inner = read(source)
    if value.op == "ReduceL1":
        inner = magnitude(inner)
    elif value.op in ("ReduceL2", "ReduceSumSquare"):
        inner = simplify(magnitude(inner) ** 2)
    op = "ReduceMean" if value.op == "ReduceMean" else "ReduceSum"
    return reduce(op, filled(inner, source), reduction_axes(value), keeps_dims(value))


@_reads("LpNormalization")
def _unit_length(value: Value) -> Term | None:
    """Of what can leave its range and is no activation. A fallback keeps its 0 for 0 / 0."""
    source, order = value.inputs[0], float(value.attribute("p", 2))
    inner = whole(source)
    is_bare = inner.is_bare or source.op == "Div"
    if not (is_bare and reach(inner).worst is Degree.BADLY and builder_of(value).has("Where")):
        return None
    axes = Axes.of((value.attribute("axis", -1),), shape_of(value))
    powers = simplify(magnitude(inner) ** order)
    total = reduce("ReduceSum", powers, axes, True)
    if inner.is_nonnegative:  # as a share it is shifted before it is squared
        return simplify(powers / total) ** (1 / order)
    return inner / total ** (1 / order)


@_reads("GlobalAveragePool")
def _pooled(value: Value) -> Term | None:
    inner, rank = whole(value.inputs[0]), rank_of(value.inputs[0])
    if rank is None or not inner.is_exponential:
        return None
    return reduce("ReduceMean", inner, Axes(tuple(range(2 - rank, 0))), True)


@_reads("ReduceMax", "ReduceMin", "ReduceProd")
def _other_reduction(value: Value) -> Term | None:
    inner = whole(value.inputs[0])
    op, sign = value.op, 1
    if op != "ReduceProd" and inner.coefficient < 0:
        op, sign = "ReduceMin" if op == "ReduceMax" else "ReduceMax", -1
    inner *= sign
    if not inner.is_exponential or not (inner.is_nonnegative or op == "ReduceProd"):
        return None
    return Reduced.term(value.graph, op, inner, reduction_axes(value), keeps_dims(value)) * sign


@_reads("CumSum")
def _cumulative(value: Value) -> Term | None:
    sums = as_prefix_sums(value)
    if not sums or not (inner := whole(sums.terms)).is_exponential:
        return None
    settings = sums.axis, sums.exclusive, sums.reverse
    return Cumulative.term(value.graph, inner.unit, *settings) * inner.coefficient


@_reads("MatMul", "Gemm", "Einsum")
def _contraction(value: Value) -> Term | None:
    matrices = value.inputs[:2] if value.op == "Gemm" else value.inputs
    # Weights are not read to learn whether they are uniform.
    terms = [_settled(each) if follows_exponential(each) else plain(each) for each in matrices]
    if not any(term.is_exponential for term in terms):
        return None
    terms = [filled(term, each) for term, each in zip(terms, matrices, strict=True)]
    if value.op == "Einsum":
        return contractions.einsum(value.attribute("equation", ""), terms)
    if value.op == "MatMul":
        return contractions.matmul(terms[0], terms[1], matrices)
    product = contractions.gemm(value, terms[0], terms[1]) * value.attribute("alpha", 1.0)
    bias = value.optional_input(2)
    return add([product, read(bias) * value.attribute("beta", 1.0)]) if bias else product


def _move(value: Value) -> Term | None:
    if sums := _cumulative(value):
        return sums
    found = move_of(value)
    if found is None:
        return None
    move, operands = found
    if value.op in RESHAPING and (seen := _same_but_for_unit_axes(value)):
        return seen
    terms = [whole(each) if each else Term(value.graph, 0.0) for each in operands]
    if not any(term.is_exponential for term in terms):
        return None
    if move.depends_on_order and not terms[0].is_nonnegative:
        return None
    if isinstance(move, AsIn) and len(terms) == 1 and not move.depends_on_order:
        return moved(move, terms[0])
    return Moved.term(value.graph, move, tuple(terms))


def _same_but_for_unit_axes(value: Value) -> Term | None:
    """Exporters drop and restore axes of size 1 freely; that must not hide a sum from its terms."""
    wanted, source = shape_of(value), value
    while source.op in RESHAPING or source.op in ("ReduceSum", "ReduceMean"):
        if not dims.same_but_for_ones(wanted, shape_of(source.inputs[0])):
            break
        source = source.inputs[0]
        if shape_of(source) == wanted:
            return read(source)
    if source is value or value.op not in RESHAPING:
        return None
    term = read(source)
    if source is not value.inputs[0] or not term.is_exponential:
        return None
    return through_unit_axes(term, shape_of(source), AsIn(value, (0,)))
