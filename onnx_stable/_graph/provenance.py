"""What an exporter recorded about where a model and its nodes came from."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import onnx

from onnx_stable._graph.graph import Graph

_TRACEBACK_FRAME = re.compile(r'^ *File "([^\n]+)", line (\d{1,9})[^\n]*(?:\n {4,}(\S.*))?', re.M)
_TORCHSCRIPT_FRAME = re.compile(r"^([^\n]+\.py|<[^\n]+>)\((\d{1,9})\): ", re.M)
_FRAMEWORK = re.compile(r"(site|dist)-packages[/\\](torch|jax|flax|keras|tensorflow)[/\\]")
_FX_NODE = re.compile(
    r"%(\w+) : \[num_users=(\d{1,9})\] = call_function\[target=torch\.ops\.\w+\.(\w+)[\w.]*\]"
    r"\(args = \((.*)\), kwargs = \{(.*)\}\)"
)
_ARGUMENT = re.compile(r"\[[^\[\]]*\]|[^,\s]+")


@dataclass(frozen=True)
class SourceLine:
    """Where the exporter says a node came from."""

    file: str
    line: int
    code: str = ""

    def __str__(self) -> str:
        return f"{self.file}:{self.line}" + (f": {self.code}" if self.code else "")


class SourceCall(NamedTuple):
    """The call of PyTorch's that a node came from, as the dynamo exporter recorded it."""

    name: str
    users: int
    target: str
    arguments: list[str]
    keywords: str

    def __str__(self) -> str:
        return f"{self.target}({', '.join(filter(None, [*self.arguments, self.keywords]))})"

    def argument(self, name: str, position: int) -> str | None:
        if position < len(self.arguments):
            return self.arguments[position]
        found = re.search(rf"\b{name}: ([^,]+)", self.keywords)
        return found[1] if found else None


def source_call(node: onnx.NodeProto) -> SourceCall | None:
    for entry in node.metadata_props:
        if entry.key == "pkg.torch.onnx.fx_node" and (found := _FX_NODE.match(str(entry.value))):
            name, users, target, arguments, keywords = found.groups()
            return SourceCall(name, int(users), target, _ARGUMENT.findall(arguments), keywords)
    return None


def source_line(nodes: Iterable[onnx.NodeProto]) -> SourceLine | None:
    """The innermost frame outside the framework, for the first of the nodes that has one."""
    for node in nodes:
        traces = (entry.value for entry in node.metadata_props if "stack" in entry.key)
        frames = [
            SourceLine(file, int(line), code)
            for trace in (*traces, node.doc_string)
            if isinstance(trace, str)  # protobuf gives bytes for text that is not UTF-8
            # TorchScript lists the innermost frame first, and a traceback lists it last.
            for file, line, code in (
                *reversed(_TRACEBACK_FRAME.findall(trace)),
                *((*frame, "") for frame in _TORCHSCRIPT_FRAME.findall(trace)),
            )
        ]
        if own := next((frame for frame in frames if not _FRAMEWORK.search(frame.file)), None):
            return own
    return None


def is_dynamo_export(graph: Graph) -> bool:
    """Its metadata is often stripped, but only this exporter of PyTorch's names nodes so."""
    return graph.model.producer_name == "pytorch" and any(
        str(step.message.name).startswith("node_")
        or any(str(entry.key).startswith("pkg.torch.") for entry in step.message.metadata_props)
        for step in graph.steps()
    )
