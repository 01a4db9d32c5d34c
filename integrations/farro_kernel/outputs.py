"""Collects Jupyter's output messages into an `Execution`. This module does no I/O."""

import base64
import re
from typing import Any

from farro_kernel.messages import CodeError, Execution, Image

MAX_ERROR_LENGTH = 8000
_IMAGE_TYPES = ("image/png", "image/jpeg", "image/gif", "image/svg+xml")
_IMAGE_OVERHEAD_BYTES = 64
_ANSI_ESCAPE = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")


class OutputCollector:
    """Builds `result`, with at most `output_limit` bytes of text and `image_limit` of images."""

    def __init__(self, output_limit: int, image_limit: int) -> None:
        self.result = Execution()
        self._remaining_text_bytes = output_limit
        self._remaining_image_bytes = image_limit

    def add_message(self, message_type: str, content: dict[str, Any]) -> None:
        if message_type == "stream":
            self.result.output += self._truncate_output(content["text"])
        elif message_type in ("execute_result", "display_data", "update_display_data"):
            self._add_display_data(content["data"])
        elif message_type == "error":
            self.result.error = parse_error(content)

    def _add_display_data(self, mime_bundle: dict[str, Any]) -> None:
        if media_type := next(
            (image_type for image_type in _IMAGE_TYPES if image_type in mime_bundle), None
        ):
            encoded_image = mime_bundle[media_type]
            data = (
                _encode_text(encoded_image)
                if media_type.endswith("xml")
                else base64.b64decode(encoded_image)
            )
            if (size := len(data) + _IMAGE_OVERHEAD_BYTES) > self._remaining_image_bytes:
                self.result.truncated = True
            else:
                self._remaining_image_bytes -= size
                self.result.images.append(Image(media_type, data))
        elif value := self._truncate_output(
            mime_bundle.get("text/markdown") or mime_bundle.get("text/plain", "")
        ):
            self.result.values.append(value)

    def _truncate_output(self, text: str) -> str:
        encoded = _encode_text(_ANSI_ESCAPE.sub("", text))
        retained = encoded[: self._remaining_text_bytes]
        self._remaining_text_bytes -= len(retained)
        self.result.truncated |= len(retained) < len(encoded)
        return retained.decode(errors="ignore")


def parse_error(content: dict[str, Any]) -> CodeError:
    return CodeError(
        _truncate_middle(content.get("ename") or "Error"),
        _truncate_middle(content.get("evalue", "the code was aborted")),
        _truncate_middle("\n".join(content.get("traceback", ()))),
    )


def _truncate_middle(text: str) -> str:
    """Keeps both ends of a long `text`, because a traceback's last lines name the error."""
    text, half = _encode_text(_ANSI_ESCAPE.sub("", text)).decode(), MAX_ERROR_LENGTH // 2
    return text if len(text) <= MAX_ERROR_LENGTH else f"{text[:half]}\n[...]\n{text[-half:]}"


def _encode_text(text: object) -> bytes:
    # A lone surrogate can't be encoded in a reply, so it is replaced.
    return str(text).encode(errors="replace")
