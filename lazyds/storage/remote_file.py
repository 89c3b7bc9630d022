"""A file on a server, read by ranges and tied to the version in which lazyds first saw it."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple, Self

from lazyds.digests import digest_json
from lazyds.errors import SourceError
from lazyds.storage.failures import request_errors
from lazyds.storage.range_requests import RangeRequests, RangesIgnoredError, Request, web_client
from lazyds.storage.ranges import Range, changed_since_opened
from lazyds.storage.retry import retrying
from lazyds.storage.url_streams import peek_url, web_validators
from lazyds.storage.urls import StorageOptions, own_options, redact, unsigned
from lazyds.storage.web import Answer

# Ranges this close share a request, since the bytes between them cost less than a second one.
_GAP_BYTES = 32 << 10
# Requests of this size keep several connections busy, and are not dominated by their latency.
_REQUEST_BYTES = 4 << 20
# How much is fetched before it is copied out and let go.
_ROUND_BYTES = 64 << 20
LET_IT_DOWNLOAD = "Let lazyds download it, by leaving out download=False."
_REMEDY = "Check the network and try again."


class RemoteStamp(NamedTuple):
    """What changes whenever a remote file does. It holds no credential, so it may be saved.

    Attributes:
        place: A digest of the URL, since an ETag tells only the versions of one file apart.
    """

    size: int
    etag: str
    place: str


@dataclass(frozen=True, repr=False)
class RemoteFile:
    """A `RangeReader` for a URL. It holds no connection, so it pickles and survives a fork.

    Attributes:
        url: Where the file is. It may hold credentials, so messages use `label`.
        size: The size that reads insist on.
        etag: The version that they insist on: the ETag or, where there is none, the file's time.
        options: Storage options for the URL.
    """

    url: str
    size: int
    etag: str
    options: StorageOptions = field(default=None, compare=False)

    @classmethod
    def at(cls, url: str, options: StorageOptions = None) -> Self:
        """The file at `url`, as it is now. It is refused unless it can be read safely by ranges."""
        found, label = peek_url(url, options, _REMEDY), redact(url)
        if not found.ranged and found.size not in (0, 1):
            raise _ranges_ignored(label)
        if found.size is None or not found.validators:
            lacking = "size" if found.size is None else "ETag or time"
            raise SourceError(
                f"The server of {label} gives no {lacking} for it, so a change between two reads "
                f"would go unnoticed. {LET_IT_DOWNLOAD}"
            )
        return cls(url, found.size, _best(found.validators), options)

    @property
    def label(self) -> str:
        return redact(self.url)

    @property
    def stamp(self) -> RemoteStamp:
        return RemoteStamp(self.size, self.etag, digest_json(unsigned(self.url)))

    def __repr__(self) -> str:
        return f"RemoteFile({self.label!r}, size={self.size}, etag={self.etag!r})"

    def check(self) -> None:
        """Raise unless the file is still as it was."""
        found = peek_url(self.url, self.options, _REMEDY)
        self._expect(found.size, found.validators)

    def read(self, start: int, stop: int) -> bytes:
        """Some bytes, which are fewer where the file ends."""
        buffer = bytearray(max(0, min(stop, self.size) - start))
        self.read_into([(start, memoryview(buffer))])
        return bytes(buffer)

    def read_into(self, ranges: Iterable[Range]) -> None:
        wanted = sorted(_cut(ranges), key=lambda each: each[0])
        if wanted and (end := max(offset + len(room) for offset, room in wanted)) > self.size:
            raise SourceError(
                f"{self.label} ends before byte {end}, where its data should. It is damaged or "
                "cut short. Upload it again."
            )
        requests: list[Request] = []
        served: list[list[Range]] = []
        pending = 0
        for offset, room in wanted:
            last, stop = requests[-1] if requests else None, offset + len(room)
            if last and offset <= last.stop + _GAP_BYTES and stop - last.start <= _REQUEST_BYTES:
                requests[-1] = last._replace(stop=max(stop, last.stop))
                served[-1].append((offset, room))
                pending += requests[-1].stop - last.stop
                continue
            if pending >= _ROUND_BYTES:
                self._fill(requests, served)
                requests, served, pending = [], [], 0
            requests.append(Request(self.url, offset, stop))
            served.append([(offset, room)])
            pending += len(room)
        if requests:
            self._fill(requests, served)

    def _fill(self, requests: list[Request], served: list[list[Range]]) -> None:
        for request, piece, ranges in zip(requests, self._fetch(requests), served, strict=True):
            content = memoryview(piece)
            for offset, room in ranges:
                room[:] = content[offset - request.start :][: len(room)]

    def _fetch(self, requests: list[Request]) -> list[bytes]:
        options = own_options(self.url, self.options)
        batch = RangeRequests(self.url, options, requests, self._check_answer)
        # Each of a web server's answers says what it is a part of. fsspec does not pass that on.
        self_checking = web_client(self.url, options) is not None

        def attempt() -> list[bytes]:
            with request_errors(self.url, self.options):
                return batch.attempt()

        try:
            pieces = retrying(attempt, f"read {self.label}", _REMEDY, lambda: len(batch.pieces))
        except RangesIgnoredError:
            raise _ranges_ignored(self.label) from None
        except SourceError:
            if not self_checking:
                # A change explains a failed read better than the failure does.
                self.check()
            raise
        whole = [len(piece) for piece in pieces] == [each.stop - each.start for each in requests]
        if not (whole and self_checking):
            self.check()
        if not whole:
            raise SourceError(f"The server of {self.label} sent less than it has. {_REMEDY}")
        return pieces

    def _check_answer(self, answer: Answer) -> None:
        if not answer.is_partial and answer.size is None:
            raise _ranges_ignored(self.label)
        self._expect(answer.size, web_validators(answer.body.headers))

    def _expect(self, size: int | None, validators: tuple[str, ...]) -> None:
        if (size, _best(validators)) != (self.size, self.etag):
            raise changed_since_opened(self.label)


def _best(validators: tuple[str, ...]) -> str:
    """Only one counts: mirrors of a file agree on its ETag, but not on its time."""
    return validators[0] if validators else ""


def _cut(ranges: Iterable[Range]) -> Iterator[Range]:
    """The ranges as plain bytes, none of them empty or longer than a request."""
    for offset, room in ranges:
        for at in range(0, room.nbytes, _REQUEST_BYTES):
            yield int(offset) + at, room.cast("B")[at : at + _REQUEST_BYTES]


def _ranges_ignored(label: str) -> SourceError:
    return SourceError(
        f"The server of {label} ignores ranges, and would send the whole file for each read. "
        f"{LET_IT_DOWNLOAD}"
    )
