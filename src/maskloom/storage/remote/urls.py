"""Taking URLs apart, and naming them without their credentials."""

import re

_WEB = re.compile(r"https?:/", re.IGNORECASE)
_NEXT_LAYER = re.compile(r"::(?=[a-zA-Z][\w+.-]*(?::/|::))")
# One slash is enough, since pathlib makes one of two.
_LAYER = re.compile(r"(.*?\w:/+)(([^/?#]*).*)", re.DOTALL)
_AUTHORITY = re.compile(r"(?:.*@)?(\[[^\]]*\]|[^:]*)(?::\d*)?", re.DOTALL)
_NUMERIC_HOST = re.compile(r"localhost|\d+\.\d+\.\d+\.\d+|\[.*\]")
_WEB_QUERY = re.compile(r"[?#]")
_OTHER_QUERY = re.compile(r"\?[\w.%-]+=")  # a question mark alone is a wildcard


def is_web(url: str) -> bool:
    return bool(_WEB.match(url))


def layers(url: str) -> list[str]:
    """The parts of a chained URL, such as `zip://a.txt::https://host/a.zip`. A web address runs to the end."""
    if is_web(url) or not (joint := _NEXT_LAYER.search(url)):
        return [url]
    return [url[: joint.start()], *layers(url[joint.end() :])]


def public_name(url: str) -> str:
    """The URL without user, password or query, safe to store and show. Text that is not a URL is unchanged."""
    return "::".join(map(_public_layer, layers(url)))


def _public_layer(layer: str) -> str:
    """A password may hold an unescaped /, ?, # or @. Where that makes a URL ambiguous, remove more, not less."""
    if not (parts := _LAYER.fullmatch(layer)):
        return layer
    scheme, rest, authority = parts.groups()
    web, valid = is_web(scheme.lstrip()), _AUTHORITY.fullmatch(authority)
    may_be_login = ":" in authority or "@" in authority or (web and "." not in authority)
    if valid and (not may_be_login or _NUMERIC_HOST.fullmatch(valid[1])):
        login_end = authority.rfind("@") + 1
    else:
        has_path = valid and rest.startswith("/", len(authority))
        query = _query_start(rest, web, 0 if has_path else max(0, rest.find("@", len(authority))))
        login_end = rest.rfind("@", 0, query) + 1
    return scheme + rest[login_end : _query_start(rest, web, login_end)]


def _query_start(text: str, web: bool, after: int) -> int:
    found = (_WEB_QUERY if web else _OTHER_QUERY).search(text, after)
    return found.start() if found else len(text)
