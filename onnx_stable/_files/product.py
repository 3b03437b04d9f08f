"""The model that a command hands over."""

from __future__ import annotations

import os
from collections.abc import Iterable
from copy import deepcopy
from functools import cached_property

from onnx import ModelProto

from onnx_stable._errors import InputError
from onnx_stable._files.samples import require_apart
from onnx_stable._files.saving import Saved, save
from onnx_stable._files.source import Source, open_model


class Product:
    warnings: list[str]
    _source: Source
    _samples: Iterable[str]  # the files that were read, and may not be written over

    @property
    def _refusal(self) -> str | None:
        """Why it may not be saved."""
        return None

    @cached_property
    def model(self) -> ModelProto:
        """If it came from a file, its weights are read on first use."""
        source, loaded = self._source, self._source.load()
        is_shared = loaded is source.model and (source.path or not source.is_edited)
        return deepcopy(loaded) if is_shared else loaded

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the model and any data files, completely or not at all.

        The path may be the original's. Weights are copied from file to file, and changes made to
        `model` are kept. A rewrite that failed its verification, or a conversion that did not pass,
        raises InputError instead.
        """
        self._write(path)

    def _write(self, path: str | os.PathLike[str]) -> Saved:
        if self._refusal:
            raise InputError(f"{self._refusal}, so {path} was not written")
        require_apart(path, self._samples, "the output")
        if self._model_differs():
            return save(Source(self.model), path)
        saved, blob = save(self._source, path), self._source.blob
        self.warnings += [warning for warning in saved.warnings if warning not in self.warnings]
        if blob and blob.content is None and not blob.is_at(blob.path):
            self._source = open_model(path)  # it replaced the file that held the weights
        return saved

    def _model_differs(self) -> bool:
        if vars(self).get("model", self._source.model) is self._source.model:
            return False
        try:
            return self.model != self._source.load()
        except InputError:  # the files have changed, so only the model in memory is left
            return True
