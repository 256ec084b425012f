"""The rule for input that we did not expect. Every protocol's request objects follow it.

| The input                                                   | What happens                        |
|-------------------------------------------------------------|-------------------------------------|
| cannot change the answer (`no_op_keys`)                     | It is accepted.                     |
| asks for what we can do, in any dialect (a field)           | It is done.                         |
| is a hint that a server may pass over (`hint_keys`)         | It is named in `X-Ignored`.         |
| would change the answer, and we cannot (`unsupported_keys`) | It is refused, with a workaround.   |
| is an unknown key                                           | As a hint, unless it is misspelt.   |

With `strict_requests`, whatever would be named in `X-Ignored` is refused instead.
"""

import difflib
from collections.abc import Collection
from urllib.parse import quote

from app.errors import InvalidRequest
from app.registry.context import RequestContext, current_request

_MAX_NAMES = 32  # in the header, which proxies limit
_MAX_NAME_LENGTH = 100
_MISSPELLING_SIMILARITY = 0.85  # `temprature` is close enough to `temperature`, but not `top_a` to `top_p`


def ignored_headers(context: RequestContext) -> dict[str, str]:
    """Return the header that names a request's ignored inputs, if there are any."""
    quoted = [quote(name, safe="$:/", errors="replace") for name in context.ignored]
    return {"x-ignored": ", ".join(quoted)} if quoted else {}


def ignore(name: str, reason: str = "this server does not support it") -> None:
    """Go on without a part of the current request, or refuse the request if the server is strict."""
    context, name = current_request(), name[:_MAX_NAME_LENGTH]
    if context.is_strict:
        message = f"{name!a} would be ignored, because {reason}, and `strict_requests` is on."
        raise InvalidRequest(message, ascii(name)[1:-1])
    if len(context.ignored) < _MAX_NAMES:
        context.ignored[name] = None


def ignore_unknown_key(key: str, known: Collection[str]) -> None:
    """Go on without an unknown key, unless it looks like a misspelling of a known one."""
    key, names = key[:_MAX_NAME_LENGTH], current_request().ignored
    if key in names or len(names) == _MAX_NAMES:  # comparing spellings is too slow to do for every message
        return
    by_letters = {_letters(name): name for name in known}
    if close := difflib.get_close_matches(_letters(key), by_letters, 1, _MISSPELLING_SIMILARITY):
        raise InvalidRequest(f"Unknown parameter {key!r} (did you mean '{by_letters[close[0]]}'?).", key)
    ignore(key, "it is an unknown parameter")


def _letters(key: str) -> str:
    """Return a key in the form that its snake case, camel case and kebab case share."""
    return key.lower().replace("_", "").replace("-", "")
