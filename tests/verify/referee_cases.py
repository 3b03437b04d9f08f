"""Puts every node test of the onnx package through the referee: `python referee_cases.py`.

Collecting them takes a while, so this runs from .ci/run and not with the other tests.
"""

import sys
import warnings
from collections import Counter

import numpy as np
import onnx
from onnx.backend.test.case.node import collect_testcases

from onnx_stable._compare.error import tensor_of
from onnx_stable._compare.judge import Judge
from onnx_stable._graph.graph import Graph
from onnx_stable._graph.protos import is_random
from onnx_stable._run.interpreter import RunError
from onnx_stable._truth.referee import Referee
from onnx_stable._truth.true_values import TrueValues


def as_array(value):
    if isinstance(value, onnx.TensorProto):
        return onnx.numpy_helper.to_array(value)
    return np.asarray(value) if np.isscalar(value) else value


def verdict(case):
    """Whether the referee accepts the values that the specification's own test expects."""
    if any(map(is_random, case.model.graph.node)):
        return "random", ""
    for inputs, outputs in case.data_sets:
        feeds = {i.name: as_array(x) for i, x in zip(case.model.graph.input, inputs, strict=False)}
        expected = list(map(as_array, outputs))
        try:
            judge = Judge(TrueValues(Referee(Graph(case.model)), feeds))
            judge.limit = max(judge.limit, case.rtol)
            if judge.unjudged:
                return "not judged", judge.unjudged
            if judge.truth.referee.library.borrowed:
                return "taken on trust", "onnx.reference does not bear onnxruntime out"
            found = zip(judge.elements(expected), expected, judge.truth.values, strict=True)
        except RunError as error:
            return "not judged", str(error)
        for errors, want, true in found:
            want, true, is_off = tensor_of(want), tensor_of(true), errors > judge.limit
            if is_off.any() and not (
                want.shape == true.shape
                and np.allclose(want[is_off].astype(float), true[is_off], 0, case.atol)
            ):
                return "DISAGREES", str(judge.error(expected))
    return "agrees", ""


def main():
    with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
        counts = Counter()
        for case in collect_testcases(None):
            try:
                word, reason = verdict(case)
            except Exception as error:
                word, reason = "CRASHES", repr(error)
            counts[word] += 1
            if word.isupper() or (reason and "--verbose" in sys.argv):
                print(f"{word} {case.name}: {reason[:200]}", flush=True)
    print(", ".join(f"{word.lower()} {count}" for word, count in counts.items()))
    return any(word.isupper() for word in counts) or not counts["agrees"]


if __name__ == "__main__":
    sys.exit(main())
