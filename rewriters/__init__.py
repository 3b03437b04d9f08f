"""The rules, one family a file. Importing a family registers it, and the first to fire wins."""

from importlib import import_module

from onnx_stable.rewriters.rule import FINDERS, RULES

for _family in ("logs", "guards", "entropy", "ratios", "repairs", "tf2onnx", "half", "masks"):
    import_module(f"{__name__}.{_family}")

__all__ = ["FINDERS", "RULES"]
