"""What the errors of HTTP and of fsspec's clients mean, in words that hold no credential."""

import contextlib
import http.client
import re
import ssl
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Self
from urllib.parse import unquote

import urllib3

from lazyds.errors import LazydsError, MissingFileError, SourceError
from lazyds.storage.retry import Interrupted
from lazyds.storage.urls import StorageOptions, is_http, redact

# S3 gives these a status that would otherwise mean "do not ask again".
_TRANSIENT_CODES = ("RequestTimeout", "ConditionalRequestConflict", "OperationAborted", "BadDigest")


class StatusError(Exception):
    """A web server's answer that holds no file."""

    def __init__(self, status: int, headers: Mapping[str, str]) -> None:
        super().__init__(status)
        self.status, self.headers = status, headers


@dataclass(frozen=True)
class Failure:
    """One failed request, whichever client made it.

    Attributes:
        error: What the client raised, or the error of the network or of TLS that it wrapped.
        cause: Why it failed, fit to be shown.
        status: The HTTP status, or 0 if no answer came or the client does not tell.
        code: An object store's own name for the error.
        retry_after: The seconds that the server asked to wait, or 0.
    """

    error: BaseException
    cause: str
    status: int = 0
    code: str = ""
    retry_after: float = 0.0

    @classmethod
    def of(cls, error: BaseException, url: str, options: StorageOptions) -> Self:
        while isinstance(error, urllib3.exceptions.HTTPError) and (inner := _wrapped(error)):
            error = inner
        status, code, headers = _answer(error)
        # An HTTP client's own errors quote the request, which a redirect may have signed.
        quotable = isinstance(error, OSError | ImportError) or not is_http(url)
        cause = _scrub(str(error) if quotable else "", url, options).rstrip(".")
        if status:
            answer = f"the server answered {status} {code or http.client.responses.get(status, '')}"
            cause = answer.strip() + (f": {cause}" if cause else "")
        elif isinstance(error, TimeoutError):
            cause = "the server fell silent (Timeout)"
        return cls(error, cause or type(error).__name__, status, code, _retry_after(headers))

    @property
    def is_missing(self) -> bool:
        """Whether the file is absent from a place that exists."""
        absent = self.status in (404, 410) or isinstance(self.error, FileNotFoundError)
        return absent and self.code != "NoSuchBucket"

    @property
    def is_denied(self) -> bool:
        return self.status in (401, 403) or isinstance(self.error, PermissionError)

    @property
    def may_hide_absence(self) -> bool:
        """Whether the file may just be missing: stores hide that from users who may not list."""
        return self.is_denied and self.status in (0, 403) and self.code in ("", "AccessDenied")

    @property
    def is_unsupported(self) -> bool:
        return self.status == 501 or isinstance(self.error, NotImplementedError)

    @property
    def is_transient(self) -> bool:
        """Whether another try could end differently."""
        if self.status:
            busy = self.status in (408, 425, 429) or self.code in _TRANSIENT_CODES
            # A status that is no error came with a body that was then cut.
            return busy or (not 300 <= self.status < 500 and not self.is_unsupported)
        # Each client has its own errors for a dropped connection, so these are the lasting ones.
        lasting = (FileNotFoundError, FileExistsError, PermissionError, NotImplementedError)
        mistakes = (ImportError, TypeError, ValueError, http.client.InvalidURL)
        return not isinstance(self.error, lasting + mistakes)

    @property
    def remedy(self) -> str:
        if self.is_denied:
            return "Check the credentials in storage_options, and that the link has not expired."
        if isinstance(self.error, ImportError):
            return (
                "Install what fsspec needs for it. The 'remote' extra covers S3 and HTTP patterns."
            )
        if isinstance(self.error, ssl.SSLCertVerificationError):
            return "If the server is right, name the certificate of its authority in SSL_CERT_FILE."
        return "Check the URL and storage_options."

    def interruption(self) -> Interrupted:
        return Interrupted(
            self.cause, self.status == 429 or self.code == "SlowDown", self.retry_after
        )


@contextlib.contextmanager
def request_errors(url: str, options: StorageOptions) -> Iterator[None]:
    """Turn a client's errors about a source into `Interrupted` or a `LazydsError`."""
    try:
        yield
    except (LazydsError, Interrupted):
        raise
    except Exception as error:
        # Not chained: a traceback would show the original, and the URL in it.
        failure, label = Failure.of(error, url, options), redact(url)
        if failure.is_missing:
            raise MissingFileError(
                f"{label} does not exist on the server. Check the URL."
            ) from None
        if failure.is_transient:
            raise failure.interruption() from None
        raise SourceError(f"Cannot read {label}: {failure.cause}. {failure.remedy}") from None


def _wrapped(error: BaseException) -> BaseException | None:
    inner = (each for each in (error.__cause__, *error.args) if isinstance(each, BaseException))
    return next(inner, None)


def _answer(error: BaseException) -> tuple[int, str, Mapping[str, str]]:
    """The status, the store's code and the headers. fsspec chains its client's error to its own."""
    for each in (error, error.__cause__):
        response: Any = getattr(each, "response", None)
        if isinstance(response, Mapping) and (facts := response.get("ResponseMetadata")):
            code = str(response.get("Error", {}).get("Code") or "")
            named = "" if code.isdigit() else code
            return facts.get("HTTPStatusCode") or 0, named, facts.get("HTTPHeaders") or {}
        # aiohttp's errors and ours have the answer's fields; those of requests and httpx hold it.
        for holder, name in ((each, "status"), (response, "status_code")):
            if isinstance(status := getattr(holder, name, None), int):
                return status, "", getattr(holder, "headers", None) or {}
    return 0, "", {}


def _retry_after(headers: Mapping[str, str]) -> float:
    """The wait in `Retry-After` or, as Hugging Face gives it, in a spent `RateLimit`."""
    lower = {name.lower(): value for name, value in headers.items()}
    with contextlib.suppress(KeyError, ValueError, urllib3.exceptions.InvalidHeader):
        return urllib3.Retry().parse_retry_after(lower["retry-after"])
    spent = re.search(r"\br=0\s*;\s*t=(\d{1,9})", lower.get("ratelimit", ""))
    return float(spent[1]) if spent else 0.0


def _scrub(text: str, url: str, options: StorageOptions) -> str:
    def strings(value: object) -> list[str]:
        if isinstance(value, Mapping):
            return [each for inner in value.values() for each in strings(inner)]
        return [value] if isinstance(value, str) else []

    login = re.findall(r"://([^/:]*):?([^/]*)@", url)
    secrets = [*strings(options), *(each for pair in login for each in pair), url.partition("?")[2]]
    for secret in sorted(filter(None, {*secrets, *map(unquote, secrets)}), key=len, reverse=True):
        text = text.replace(secret, "***")
    return re.sub(r"(://[^\s?]*)\?\S*", r"\1", text)
