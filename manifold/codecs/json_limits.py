"""Limits on the depth and size of JSON, checked before it is parsed.

Parsing first would be too late: in memory, `[],` grows twentyfold.
"""

import json
import re
from itertools import accumulate

from manifold import limits
from manifold.errors import InvalidInput, TooLarge

_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{}:'))
_STRING = re.compile(rb'"[^"]*"?')
_STEPS = dict(zip(b"[{]}:", (1, 1, -1, -1, 0), strict=True))


def require_within_limits(data: bytes | bytearray, what: str) -> None:
    """Refuse JSON that is nested too deeply, or that has too many arrays, objects and keys.

    `what` is the subject of the error message. Whether the data is JSON at all is left to the
    parser.
    """
    if data.count(b"[") + data.count(b"{") <= limits.JSON_DEPTH and len(data) < limits.JSON_PARTS:
        return
    if not (encoding := json.detect_encoding(data)).startswith("utf-8"):
        data = data.decode(encoding, "replace").encode()
    marks = data.replace(b"\\\\", b"").replace(b'\\"', b"").translate(None, _NOT_STRUCTURE)
    marks = _STRING.sub(b"", marks.replace(b'""', b""))
    # A parser stops at a stray closing bracket, so it never gets further than this.
    steps = map(_STEPS.__getitem__, marks[: 2 * limits.JSON_PARTS])
    if max(accumulate(steps), default=0) > limits.JSON_DEPTH:
        raise InvalidInput(f"{what} is nested over {limits.JSON_DEPTH} deep. Flatten it.")
    if sum(map(marks.count, b"[{:")) > limits.JSON_PARTS:
        raise TooLarge(
            f"{what} has over {limits.JSON_PARTS:,} arrays, objects and keys. Send it in parts."
        )
