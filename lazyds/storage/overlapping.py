"""Many small GETs from one thread: each is sent on its own connection before any answer is read.

A thread for each request costs more CPU, since the threads hand the GIL to each other at every
system call. That is what limits a stream of blocks from a nearby server.
"""

import contextlib
from collections import deque
from collections.abc import Callable, Generator, Mapping
from concurrent.futures import Executor, wait
from urllib.parse import SplitResult, urlsplit

from urllib3.connection import HTTPConnection, HTTPSConnection
from urllib3.exceptions import TimeoutError as ReadTimeout

from lazyds.storage.failures import StatusError
from lazyds.storage.web import CONNECTIONS, Answer, Route, WebClient, answer_of, target_of

# For all the threads of a process together, each of which would else open `CONNECTIONS`.
_MOST_CONNECTIONS = 2 * CONNECTIONS
# A route belongs to one process, so a forked child never touches its parent's connections.
_idle: dict[tuple[Route, str, str], list[HTTPConnection]] = {}


def overlap(
    client: WebClient,
    asked: Mapping[int, tuple[str, str]],
    receive: Callable[[int, Answer], bytes | None],
    threads: Executor,
    at_once: int,
) -> Generator[tuple[int, bytes], None, tuple[int, Exception] | None]:
    """Ask one server for numbered URLs and spans, and yield what `receive` reads of each answer.

    It has up to `at_once` under way, and returns the first failure, if there is one.

    It leaves out whatever is not the plain case, such as a proxy or a redirect, for
    `WebClient.get`. After a failure it asks for no more, but takes the answers under way.
    """
    waiting = deque(asked)
    server = urlsplit(asked[waiting[0]][0])
    route = client.route(server)
    if route.proxy:
        return None
    if (key := (route, server.scheme, server.netloc)) not in _idle:
        _idle.setdefault(key, [_unopened(route, server) for _ in range(_MOST_CONNECTIONS)])
    idle, failure, number = _idle[key], None, waiting[0]
    if len(idle) < (wanted := min(len(asked), at_once, CONNECTIONS)) // 2:
        return None
    held: list[HTTPConnection] = []
    busy: deque[tuple[int, HTTPConnection]] = deque()
    try:
        with contextlib.suppress(IndexError):
            while len(held) < wanted:
                held.append(idle.pop())
        _open(held, client.options.silence, threads)
        for connection in held:
            busy.append((number := waiting.popleft(), connection))
            _send(client, connection, *asked[number])
        while busy:
            (number, connection), piece = busy[0], None
            try:
                with contextlib.closing(body := connection.getresponse()):
                    if body.status >= 400 and body.status != 416:
                        raise StatusError(body.status, body.headers)
                    if body.status == 206 and body.length_remaining is not None:
                        piece = receive(number, answer_of(body))
                    elif body.status != 416:
                        # With no connections to give, this server is not asked this way again.
                        _idle[key] = []
                        waiting.clear()
                if body.length_remaining != 0:
                    connection.close()
            except (TimeoutError, ReadTimeout):
                # Each of the others could take as long again.
                raise
            except Exception as error:
                failure = failure or (number, error)
                connection.close()
                waiting.clear()
            answered, _ = busy.popleft()
            # Opening one again here would keep all the others waiting for its handshake.
            if waiting and not connection.is_closed:
                busy.append((number := waiting.popleft(), connection))
                _send(client, connection, *asked[number])
            if piece is not None:
                yield answered, piece
    except Exception as error:
        return failure or (number, error)
    finally:
        # An answer that is left unread must never be taken for a later request's.
        for _, connection in busy:
            connection.close()
        idle += held
    return failure


def _unopened(route: Route, server: SplitResult) -> HTTPConnection:
    if server.scheme == "https":
        return HTTPSConnection(server.hostname or "", server.port or 443, **route.tls_settings)
    return HTTPConnection(server.hostname or "", server.port or 80)


def _open(connections: list[HTTPConnection], silence: float | None, threads: Executor) -> None:
    """On threads, since each handshake takes several round trips."""
    closed = [each for each in connections if not each.is_connected]
    for connection in closed:
        connection.close()
        connection.timeout = silence
    for opening in wait([threads.submit(each.connect) for each in closed]).done:
        opening.result()


def _send(client: WebClient, connection: HTTPConnection, url: str, span: str) -> None:
    parts = client.with_query(urlsplit(url))
    headers = client.headers(parts, parts, span)
    connection.timeout = client.options.silence
    connection.request(
        "GET", target_of(parts), headers=headers, preload_content=False, decode_content=False
    )
