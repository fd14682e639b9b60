"""Which failures pass, and how long they are waited out."""

import errno
import math
import os
import random
import re
import socket
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from http import HTTPStatus
from threading import current_thread
from time import monotonic, sleep, time
from typing import NamedTuple, TypeVar

from maskloom.errors import InputError, log
from maskloom.storage.parallel import FETCHING

PATIENCE = 900.0
"""Seconds from a first failure to the last attempt. It spans three of the Hub's windows for rate limits."""
SHORT_PATIENCE = 30.0
"""The same, for a failure that may just as well be a wrong address or a damaged file."""
FIRST_WAIT, LONGEST_WAIT = 0.5, 30.0

_PASSING = (408, 425, 429, 500, 502, 503, 504, *range(520, 525))
_PHRASES = {status.value: status.phrase for status in HTTPStatus}
_RATE_LIMIT = re.compile(r"\br=0\s*;\s*t=(\d+)")
"""In a RateLimit header: no request remains for so many seconds."""
# Errors are told by their classes' names, since each library has its own and none of them need be installed.
_BROKEN = {
    *("ConnectionError", "TimeoutError"),  # Python's, and those of botocore and requests
    *("HTTPClientError", "IncompleteReadError", "ResponseParserError"),  # botocore
    *("ClientConnectionError", "ClientPayloadError"),  # aiohttp
    *("TransportError", "Timeout", "ChunkedEncodingError"),  # httpx and requests
}
_LASTING = {"SSLCertVerificationError", "UnsupportedProtocol", "LocalProtocolError", "OfflineModeIsEnabled"}
_NO_CONNECTION = {"ConnectTimeout", "ConnectTimeoutError", "ConnectionTimeoutError", "ClientConnectorError"}
_NO_ROUTE = (errno.ECONNREFUSED, errno.EHOSTUNREACH, errno.ENETUNREACH, errno.ENETDOWN)

T = TypeVar("T")


class Interruption(Exception):
    """A temporary failure, worth a retry. Its text is shown to the user, so it must never hold a URL.

    `wait` is what the server asked for. `at_first` is the patience with an address that has not answered yet.
    """

    def __init__(self, reason: str, wait: float = 0.0, patience: float = math.inf, at_first: float = math.inf) -> None:
        super().__init__(reason)
        self.wait, self.patience, self.at_first = wait, patience, at_first


class Garbled(Exception):
    """Bytes that fail their checksum. Waiting would not help, so they are fetched again at once, `attempts` times."""

    def __init__(self, attempts: int = 8) -> None:
        self.attempts = attempts


class Answer(NamedTuple):
    """An HTTP status that is no success."""

    status: int
    headers: Mapping[str, str]
    code: str = ""
    """S3's name for the error."""

    def reason(self, peer: str = "the server") -> str:
        name = self.code if self.code.isalpha() else _PHRASES.get(self.status, "")
        return f"{peer} answered {self.status} {name}".rstrip()

    def interruption(self, peer: str = "the server") -> Interruption | None:
        # S3 reports an upload that stalled with 400, and some failures in the body of a 200.
        if self.status not in _PASSING and self.code not in ("RequestTimeout", "SlowDown", "InternalError"):
            return None
        waits = [_seconds(self.headers.get("retry-after", ""))]
        waits += map(float, _RATE_LIMIT.findall(self.headers.get("ratelimit", "")))
        return Interruption(self.reason(peer), max(waits))


def _seconds(retry_after: str) -> float:
    """The header gives either seconds or a date."""
    from email.utils import mktime_tz, parsedate_tz  # slow to import

    if retry_after.isdecimal():
        return float(retry_after)
    with suppress(ValueError, OverflowError):
        if date := parsedate_tz(retry_after):
            return mktime_tz(date) - time()
    return 0.0


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    seen = []
    while error is not None and error not in seen:
        yield error
        seen.append(error)
        error = error.__cause__ or error.__context__


def answer_behind(error: BaseException) -> Answer | None:
    """What the server said, if a file system's error comes from a status."""
    for cause in (error, error.__cause__):
        response = getattr(cause, "response", None)
        if isinstance(response, dict) and "HTTPStatusCode" in response.get("ResponseMetadata", {}):  # botocore
            details, code = response["ResponseMetadata"], response.get("Error", {}).get("Code")
            return Answer(details["HTTPStatusCode"], details.get("HTTPHeaders", {}), code or "")
        if response is not None and hasattr(response, "status_code"):
            return Answer(response.status_code, response.headers)
    return None


def interruption_behind(error: BaseException) -> Interruption | None:
    """None if trying again can't mend a file system's error."""
    if answer := answer_behind(error):
        return answer.interruption()
    names = {kind.__name__ for cause in _causes(error) for kind in type(cause).__mro__}
    if names & _LASTING or isinstance(error, FileNotFoundError | PermissionError):
        return None
    if isinstance(error, EOFError) or getattr(error, "errno", None) == errno.EIO:
        return Interruption(f"reading it failed: {type(error).__name__}", patience=SHORT_PATIENCE)
    return broken_connection(error) if names & _BROKEN or getattr(error, "errno", None) in _NO_ROUTE else None


def broken_connection(error: BaseException, peer: str = "host") -> Interruption:
    for cause in _causes(error):
        if type(cause).__name__ == "SSLError":  # perhaps https:// for a server that speaks plain HTTP
            return Interruption("its TLS fails", at_first=SHORT_PATIENCE)
        if isinstance(cause, socket.gaierror):
            at_first = SHORT_PATIENCE if cause.errno == socket.EAI_AGAIN else 0.0
            return Interruption(f"the {peer} can't be reached: it was not found", at_first=at_first)
        if isinstance(cause, OSError) and cause.errno in _NO_ROUTE:
            return Interruption(f"the {peer} can't be reached: {os.strerror(cause.errno)}", at_first=SHORT_PATIENCE)
    if type(error).__name__ in _NO_CONNECTION:
        return Interruption(f"the {peer} can't be reached: {type(error).__name__}", at_first=SHORT_PATIENCE)
    return Interruption(f"the connection broke: {type(error).__name__}")


_spoke_at = -math.inf


def _may_speak() -> bool:
    """Whether to log a retry. Dozens of fetching threads fail together, so they share one warning every 5 seconds."""
    global _spoke_at
    if current_thread().name == FETCHING and monotonic() < _spoke_at + 5:
        return False
    _spoke_at = monotonic()
    return True


def with_retries(
    attempt: Callable[[], T], name: str, after_failure: Callable[[], None] = lambda: None, *, first: bool = False
) -> T:
    """The result of `attempt`, once it raises no Interruption or Garbled. `first`: the address may be wrong."""
    pause, waited, began, garbled = FIRST_WAIT, 0.0, math.inf, 0
    while True:
        try:
            return attempt()
        except Garbled as fault:
            garbled += 1
            if garbled >= fault.attempts:
                raise
            continue
        except Interruption as interruption:
            reason, asked = str(interruption), interruption.wait
            first = first and interruption.at_first < math.inf  # any other failure shows that somebody is there
            patience = min(PATIENCE, interruption.patience, interruption.at_first if first else math.inf)
        after_failure()
        began = min(began, monotonic())
        waited = max(waited, monotonic() - began)  # the libraries' own retries take time too
        if waited >= patience:
            tried = f", after trying for {waited:.0f} s" if patience else ""
            raise InputError(f"{name}: {reason}{tried}. Check the URL and the connection, or try again later.")
        # Jitter keeps workers that failed together from retrying together.
        wait = min(max(asked, pause * random.SystemRandom().uniform(0.75, 1.25)), patience - waited)
        if _may_speak():
            log.warning("%s: %s. Trying again in %.1f s.", name, reason, wait)
        sleep(wait)
        pause, waited = min(2 * pause, LONGEST_WAIT), waited + wait
