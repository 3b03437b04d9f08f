"""Every rule, in the order in which they are asked."""

from onnx_stable.rewriters.explog import (
    decisions,
    differences,
    entropy,
    guards,
    logs,
    padding,
    ratios,
    readers,
)
from onnx_stable.rewriters.exporters import distributions, own_ops, repairs, tf2onnx
from onnx_stable.rewriters.half import masks, regions, sources
from onnx_stable.rewriters.rule import RuleSet
from onnx_stable.rewriters.special import (
    cancellations,
    factors,
    inverses,
    lengths,
    roots,
    series,
    squares,
    tails,
)

CATALOG = RuleSet.of(
    *distributions.RULES,
    *logs.RULES,
    *entropy.RULES,
    *cancellations.RULES,
    *roots.RULES,
    *series.RULES,
    *guards.RULES,
    *ratios.RULES,
    *readers.RULES,
    *tails.RULES,
    *inverses.RULES,
    *repairs.RULES,
    *tf2onnx.RULES,
    *own_ops.RULES,
    *regions.RULES,
    *masks.RULES,
    *sources.RULES,
    *squares.RULES,
    *lengths.RULES,
    *factors.RULES,
    holds=(differences.HIDDEN_MASK, differences.MIRRORED, *readers.UNMENDABLE),
    companions=(decisions.meeting, padding.meeting),
)
