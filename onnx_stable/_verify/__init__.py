"""`onnx_stable.verify`: proves an edit of a model, whoever made it. See docs/verify.md."""

from __future__ import annotations

from onnx_stable._files import ModelLike
from onnx_stable._verify.inputs import Inputs
from onnx_stable._verify.results import Verification
from onnx_stable._verify.verifier import Verifier

__all__ = ["Verification", "Verifier", "verify"]


def verify(
    original: ModelLike,
    rewritten: ModelLike,
    *,
    inputs: Inputs | None = None,
    provider: str = "cpu",
) -> Verification:
    """Judge each site at which two models differ against arbitrary precision, and run both.

    Args:
        original: An `onnx.ModelProto` or the path of a model file.
        rewritten: The same model after an edit, by `rewrite`, by hand or by another tool.
        inputs: Arrays by input name, or the path of an .npz file, for the whole-model run.
            Without them, inputs are generated from a fixed seed.
        provider: "cpu" or "cuda".

    Returns:
        A result with `passed`, a verdict for each of its `sites`, and the `model` comparison.

    Raises:
        InputError: A model or the inputs are unusable, or onnxruntime is not installed.
    """
    return Verifier(original, rewritten, inputs, provider).run()
