"""The three text formats. Reading goes by a file's content, writing by its extension."""

from __future__ import annotations

import io
import re
from copy import deepcopy
from pathlib import Path

import onnx
from google.protobuf import json_format, text_format
from google.protobuf.message import DecodeError
from onnx import ModelProto, TensorProto, numpy_helper

from onnx_stable._files.contents import contents_of
from onnx_stable._files.diagnosis import NOT_A_MODEL, TOO_DEEP, BadModelError
from onnx_stable._files.wire import MAX_MESSAGE_DEPTH

BINARY = "protobuf"

_OPENINGS = {"json": r"\{", "textproto": r"\w+\s*[:{<]", "onnxtxt": r"<|\w+\s*\("}
_STRINGS_AND_COMMENTS = re.compile(r'"(?:[^"\\]++|\\.)*+"|#[^\n]*+', re.DOTALL)


def format_for(path: Path) -> str:
    registry = onnx.serialization.registry
    return registry.get_format_from_file_extension(path.suffix.lower()) or BINARY


def is_text(head: bytes) -> bool:
    # A binary model is full of small tags and lengths, which are control characters.
    return not re.search(rb"[\x00-\x08\x0e-\x19]", head[:256])


def parse(content: bytes, named_as: str) -> tuple[ModelProto, str]:
    """The model and the name of its format. The format it is named as is only a last resort."""
    text = _decode(content)
    body = re.sub(r"\A(?:\s++|#[^\n]*+)*+", "", text, count=1)
    if not body:
        raise BadModelError("is empty but for white space or comments; export the model again")
    form = next((form for form, start in _OPENINGS.items() if re.match(start, body)), named_as)
    if form not in _OPENINGS:
        raise BadModelError(NOT_A_MODEL)
    _require_shallow(text)
    try:
        if form == "json":
            model = json_format.Parse(text, ModelProto(), max_recursion_depth=4 * MAX_MESSAGE_DEPTH)
        elif form == "textproto":
            model = text_format.Parse(text, ModelProto())
        else:
            model = onnx.parser.parse_model(text)
    except (RecursionError, DecodeError):
        raise BadModelError(TOO_DEEP) from None
    except (
        json_format.ParseError,
        text_format.ParseError,
        onnx.parser.ParseError,
        ValueError,  # the last three are how C++ exceptions leave onnx's parser
        IndexError,
        RuntimeError,
    ) as error:
        raise BadModelError(
            f"is not an ONNX model in valid {form} ({_brief(error)}); "
            "correct the text or pass the binary model"
        ) from None
    return model, form


def serialize(model: ModelProto, form: str) -> bytes | None:
    """None if the text would not read back as the same model."""
    try:
        content: bytes = onnx.serialization.registry.get(form).serialize_proto(model)
        again, _ = parse(content, form)
        return content if _meaning(again) == _meaning(model) else None
    except (BadModelError, ValueError, TypeError, RuntimeError):
        return None


def _decode(content: bytes) -> str:
    try:
        return io.TextIOWrapper(io.BytesIO(content), "utf-8-sig").read()
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise BadModelError(
            f"is neither a binary ONNX model nor UTF-8 text (see line {line}); save it as UTF-8"
        ) from None


def _require_shallow(text: str) -> None:
    """The parsers recurse, and onnx's would overflow the C stack."""
    depth = 0
    for bracket in re.finditer(r"[{(]|([})])", _STRINGS_AND_COMMENTS.sub("", text)):
        depth += -1 if bracket[1] else 1
        if depth > 2 * MAX_MESSAGE_DEPTH:
            raise BadModelError(TOO_DEEP)


def _brief(error: Exception) -> str:
    detail = error.args[0] if error.args else ""
    text = detail.decode(errors="replace") if isinstance(detail, bytes) else str(error)
    text = " ".join(text.partition("Available Fields")[0].split())
    text = re.sub(r"Failed to parse (\w+) field: ", r"\1: ", text).rstrip(".")
    return text if len(text) <= 160 else f"{text[:80]} ... {text[-75:]}"


def _meaning(model: ModelProto) -> object:
    """What a text format must keep. It may re-encode tensors, and drop empty fields and the
    doc strings of nodes."""
    copy = deepcopy(model)
    for tensor in contents_of(copy).tensors:
        if tensor.data_location != TensorProto.EXTERNAL and tensor.data_type:
            plain = numpy_helper.from_array(numpy_helper.to_array(tensor), tensor.name)
            plain.doc_string = tensor.doc_string
            plain.metadata_props.extend(tensor.metadata_props)
            tensor.CopyFrom(plain)
    lines = text_format.MessageToString(copy, print_unknown_fields=True).splitlines()
    return [line for line in lines if not re.fullmatch(r'\s*\w+: ""|\s+doc_string: .*', line)]
