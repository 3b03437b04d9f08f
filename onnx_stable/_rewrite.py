"""`onnx_stable.rewrite`: the engine, with files on both sides of it."""

from __future__ import annotations

import copy
import os
from collections.abc import Iterable
from typing import NamedTuple

from onnx import ModelProto

from onnx_stable import _engine, _files
from onnx_stable._errors import InputError
from onnx_stable._files import ModelLike, Source
from onnx_stable._records import Site, Skipped


class Rewritten(NamedTuple):
    source: Source  # the new model, whose weights are still in the original's files
    sites: list[Site]
    skipped: list[Skipped]
    warnings: list[str]


def rewrite_source(
    original: Source, mode: str, enable: Iterable[str], disable: Iterable[str]
) -> Rewritten:
    try:
        outcome = _engine.rewrite_model(
            original.model,
            mode=mode,
            enable=_names(enable),
            disable=_names(disable),
            read_tensor=original.read_tensor,
        )
    except UnicodeDecodeError as error:  # protobuf reads such a name, but will not write it
        raise InputError(
            f"the name {error.object[:60]!r} is not UTF-8, which ONNX requires; export the model "
            "again, or rename that value"
        ) from None
    warnings = [*original.warnings, *outcome.warnings]
    return Rewritten(original.edited(outcome.model), outcome.sites, outcome.skipped, warnings)


def _names(rules: Iterable[str]) -> tuple[str, ...]:
    return (rules,) if isinstance(rules, str) else tuple(rules)


class Result:
    """What `rewrite` made of a model.

    Attributes:
        sites: The subgraphs that were replaced.
        skipped: The naive subgraphs that were left alone, each with its reason.
        warnings: Doubts about the model as a whole.
    """

    def __init__(self, rewritten: Rewritten) -> None:
        self._source, self.sites, self.skipped, self.warnings = rewritten
        self._model: ModelProto | None = None

    def __repr__(self) -> str:
        return f"<Result: {len(self.sites)} rewritten, {len(self.skipped)} left alone>"

    @property
    def model(self) -> ModelProto:
        """The rewritten model. If it came from a file, its weights are read on first use."""
        if self._model is None:
            loaded = self._source.load()
            shared = self._source.path is not None and loaded is self._source.model
            self._model = copy.deepcopy(loaded) if shared else loaded
        return self._model

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the model and any data files, completely or not at all.

        The path may be the original's. Weights are copied from file to file, and changes made to
        `model` are kept.
        """
        source = self._source
        if self._model is not None and source.path is not None and self._model_differs():
            _files.save(Source(self._model), path)
            return
        saved = _files.save(source, path)
        self.warnings += [warning for warning in saved.warnings if warning not in self.warnings]
        if source.blob and source.blob.content is None and not source.blob.is_at(source.blob.path):
            self._source = _files.open_model(path)  # it replaced the file that held the weights

    def _model_differs(self) -> bool:
        try:
            return self._model != self._source.load()
        except InputError:  # the files have changed, so only the model in memory is left
            return True


def rewrite(
    model: ModelLike,
    mode: str = "standard",
    enable: Iterable[str] = (),
    disable: Iterable[str] = (),
) -> Result:
    """Replace a model's numerically naive subgraphs with stable ones.

    Args:
        model: An `onnx.ModelProto`, which is never modified, or the path of a model file.
        mode: "standard" emits standard operators at the model's own opset. "custom" emits fused
            operators, each with its standard form embedded, so the model also runs without the
            library.
        enable: Opt-in rules to add; "all" adds every one.
        disable: Rules to leave out.

    Raises:
        InputError: The model is unreadable or malformed, or a rule or the mode is unknown.
    """
    original = _files.open_model(model)
    rewritten = rewrite_source(original, mode, enable, disable)
    if rewritten.source.model is model:  # so that editing the result cannot edit the argument
        rewritten = rewritten._replace(source=Source(copy.deepcopy(original.model)))
    return Result(rewritten)
