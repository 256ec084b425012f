"""The recorded values that were corrected on purpose. Each has a line in docs/upgrading.md."""

import re

_CORRECTED = (
    # Responses are stored, and have the values that Open Responses requires in place of null.
    r"/responses: .*/store was False, and is True",
    r"/responses: .*/(temperature|top_p) was None, and is [\d.]+",
    r"/responses: .*/text/format/strict was None, and is False",
    # These errors now name their real cause.
    r"/errors: (refused parameter|stored response)/body/error/message was .*",
    # `runtime: auto` now chooses ONNX Runtime for this embedder. Its vectors are still compared.
    r"/status/body/models/embed/runtime was 'packed', and is 'onnx'",
    # A field that was required may be left out.
    r".*/body/POST /.* was True, and is False",
)


def is_corrected(difference):
    return any(re.fullmatch(pattern, difference) for pattern in _CORRECTED)
