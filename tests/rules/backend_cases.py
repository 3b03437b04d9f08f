"""Puts every node test of the onnx package through both modes: `python backend_cases.py`.

Collecting them takes a while, so this runs from .ci/run and not with the other tests.
"""

import sys
import warnings

import numpy as np
import onnx
from harness import run
from onnx.backend.test.case.node import collect_testcases

import onnx_stable


def as_array(value):
    return onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else value


def passes(case, model, library=False):
    for inputs, expected in case.data_sets:
        feeds = {i.name: as_array(v) for i, v in zip(model.graph.input, inputs, strict=False)}
        feeds = {name: np.asarray(v) if np.isscalar(v) else v for name, v in feeds.items()}
        try:
            for got, want in zip(run(model, feeds, library=library), expected, strict=True):
                want = np.asarray(as_array(want))
                assert got.shape == want.shape
                assert got.dtype == want.dtype
                np.testing.assert_allclose(got, want, case.rtol, case.atol)
        except Exception:
            return False
    return True


def main():
    with warnings.catch_warnings(action="ignore"):
        cases = collect_testcases(None)
    changed, judged, broken = set(), set(), []
    for case in cases:
        for mode, enable in [(m, e) for m in ("standard", "custom") for e in ([], ["all"])]:
            model = onnx_stable.rewrite(case.model, mode=mode, enable=enable).model
            if model == case.model:
                continue
            changed.add(case.name)
            if passes(case, case.model):
                judged.add(case.name)
                if not passes(case, model) or not passes(case, model, library=True):
                    broken.append(f"{case.name} ({mode}, enable={enable})")
    print(*broken, sep="\n", end="\n" if broken else "")
    print(
        f"{len(cases)} backend cases: {len(changed)} rewritten, of which {len(judged)} passed "
        f"before; {len(broken)} broken"
    )
    return bool(broken) or not judged


if __name__ == "__main__":
    sys.exit(main())
