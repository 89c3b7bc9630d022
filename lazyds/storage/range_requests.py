"""Many reads by range at once, from a web server or from any of fsspec's file systems."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from typing import Any, NamedTuple

from lazyds.errors import CacheError
from lazyds.storage.failures import StatusError
from lazyds.storage.file_systems import open_file_system
from lazyds.storage.overlapping import overlap
from lazyds.storage.retry import Interrupted
from lazyds.storage.urls import is_http, redact
from lazyds.storage.web import CONNECTIONS, Answer, WebClient

# A server that ignores ranges may send this much that is not wanted: it costs about one request.
_TOLERATED_BYTES = 256 << 10
# An answer waits for its turn in the system's buffer. A longer one would stall its connection.
_OVERLAPPED_BYTES = 2 << 20

# Threads do not survive a fork, so each process has its own.
_pools: dict[int, ThreadPoolExecutor] = {}


class Request(NamedTuple):
    """Some bytes of one file. What comes is short where the file ends early."""

    url: str
    start: int
    stop: int


class RangesIgnoredError(CacheError):
    """A server sends a whole file when it is asked for a part."""


class RangeRequests:
    """Requests to one place. Each `attempt` makes those that have not been answered yet.

    The caller waits between attempts, so that an interrupt from the keyboard ends the wait.

    Attributes:
        pieces: What has come, by the number of its request.
        failed: The request whose error the last attempt raised.
    """

    def __init__(
        self,
        base: str,
        options: Mapping[str, Any],
        requests: Sequence[Request],
        check: Callable[[Answer], None] = lambda answer: None,
    ) -> None:
        """`base` chooses the file system. `check` sees each answer of a web server's."""
        self._base, self._options, self._requests, self._check = base, options, requests, check
        self.pieces = {n: b"" for n, each in enumerate(requests) if each.stop <= each.start}
        self.failed: Request | None = None
        self._unreported: list[Exception] = []

    def arriving(self, at_once: int) -> Iterator[tuple[int, bytes]]:
        """Before any attempt: what the plain case gives, as it comes. None of it is kept.

        A failure is left for the next `attempt` to raise, so that it counts as that attempt's.
        """
        try:
            if client := web_client(self._base, self._options):
                numbers = self._missing(range(len(self._requests)))
                yield from self._overlapped(client, numbers, at_once)
        except Exception as error:
            self._unreported.append(error)

    def attempt(self, numbers: Sequence[int] | None = None) -> list[bytes]:
        """The bytes of some requests, or all. A client's own error may hold credentials."""
        numbers = range(len(self._requests)) if numbers is None else numbers
        if self._unreported:
            raise self._unreported.pop()
        if missing := self._missing(numbers):
            self.failed = self._requests[missing[0]]
            if client := web_client(self._base, self._options):
                for number, piece in self._overlapped(client, missing, CONNECTIONS):
                    self.pieces[number] = piece
                rest = self._missing(missing)
                self._on_threads(lambda request: self._from_web(client, request), rest)
            elif (system := open_file_system(self._base, self._options)[0]).async_impl:
                self._on_event_loop(system, missing)
            else:
                self._on_threads(self._from_file_system, missing)
        return [self.pieces[n] for n in numbers]

    def _missing(self, numbers: Sequence[int]) -> list[int]:
        return [n for n in numbers if n not in self.pieces]

    def _overlapped(
        self, client: WebClient, numbers: list[int], at_once: int
    ) -> Iterator[tuple[int, bytes]]:
        """Get what the plain case gives. What is left, `_from_web` gets or explains."""
        requests = {number: self._requests[number] for number in numbers}
        total = sum(each.stop - each.start for each in requests.values())
        if len(requests) < 2 or total > len(requests) * _OVERLAPPED_BYTES:
            return

        def receive(number: int, answer: Answer) -> bytes | None:
            self._check(answer)
            _, start, stop = requests[number]
            length = min(stop, answer.size or stop) - start
            if (answer.start, answer.body.length_remaining) != (start, length):
                return None
            if len(piece := answer.body.read(length)) < length:
                raise Interrupted("the connection ended before the range did")
            return piece

        asked = {n: (url, f"{start}-{stop - 1}") for n, (url, start, stop) in requests.items()}
        if failure := (yield from overlap(client, asked, receive, _threads(), at_once)):
            self.failed = requests[failure[0]]
            raise failure[1]

    def _on_threads(self, fetch: Callable[[Request], bytes], numbers: list[int]) -> None:
        def run(number: int) -> None:
            self.pieces[number] = fetch(self._requests[number])

        if len(numbers) == 1:
            self.failed = self._requests[numbers[0]]
            return run(numbers[0])
        futures = {_threads().submit(run, number): number for number in numbers}
        try:
            wait(futures, return_when=FIRST_EXCEPTION)
        finally:
            # A server that fails one request is not sent all the others.
            begun = [future for future in futures if not future.cancel()]
        wait(begun)
        for future in begun:
            self.failed = self._requests[futures[future]]
            future.result()

    def _on_event_loop(self, system: Any, numbers: list[int]) -> None:
        asked = [self._requests[number] for number in numbers]
        urls, starts, stops = map(list, zip(*asked, strict=True))
        results = system.cat_ranges(urls, starts, stops, on_error="return", batch_size=CONNECTIONS)
        for number, request, result in zip(numbers, asked, results, strict=True):
            if not isinstance(result, BaseException):
                self.pieces[number] = _within(request, result)
        for request, result in zip(asked, results, strict=True):
            if isinstance(result, BaseException):
                self.failed = request
                raise result

    def _from_file_system(self, request: Request) -> bytes:
        # fsspec gives each thread its own, which matters where one holds a connection or an offset.
        system, own_path = open_file_system(self._base, self._options)
        path = own_path if request.url == self._base else request.url
        piece = system.cat_file(path, start=request.start, end=request.stop, cache_type="none")
        return _within(request, piece)

    def _from_web(self, client: WebClient, request: Request) -> bytes:
        url, start, stop = request
        piece = b""
        # A server may send less than was asked for, and expect to be asked for the rest.
        while (at := start + len(piece)) < stop:
            try:
                with client.get(url, f"{at}-{stop - 1}") as answer:
                    self._check(answer)
                    if not answer.is_partial:
                        return _out_of_whole(request, answer)
                    if answer.start != at:
                        raise Interrupted("the server sent another range than was asked for")
                    more = answer.body.read(stop - at)
            except StatusError as error:
                if error.status != 416:
                    raise
                break
            if not more:
                raise Interrupted("the connection ended before the range did")
            piece += more
            stop = min(stop, answer.size or stop)
        return piece


def _threads() -> ThreadPoolExecutor:
    pid = os.getpid()
    return _pools.get(pid) or _pools.setdefault(
        pid, ThreadPoolExecutor(CONNECTIONS, "lazyds-request")
    )


def web_client(url: str, options: Mapping[str, Any]) -> WebClient | None:
    """The client that reads a URL in place, or `None` if fsspec has to."""
    client = WebClient(options) if is_http(url) else None
    return client if client and not client.options.needs_aiohttp else None


def _out_of_whole(request: Request, answer: Answer) -> bytes:
    """A range out of the whole file, if that is small or is about what was asked for."""
    most = request.stop - request.start + _TOLERATED_BYTES
    if (answer.size or 0) > most or len(whole := answer.body.read(most + 1)) > most:
        raise _ignored(request)
    if answer.size is not None and len(whole) < answer.size:
        raise Interrupted("the connection ended before the file did")
    return whole[request.start : request.stop]


def _within(request: Request, piece: bytes) -> bytes:
    """What a file system gave, which is the whole file if its server ignores ranges."""
    excess = len(piece) - (request.stop - request.start)
    if excess > _TOLERATED_BYTES:
        raise _ignored(request)
    return piece[request.start : request.stop] if excess > 0 else piece


def _ignored(request: Request) -> RangesIgnoredError:
    return RangesIgnoredError(
        f"The server of {redact(request.url)} ignores ranges, and would send the whole file for "
        "each part of it. Download it, or use a server that honours the Range header."
    )
