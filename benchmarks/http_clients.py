"""Ranges over HTTP as lazyds reads them with urllib3, against obstore, and after a fork."""

import asyncio
import multiprocessing
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from typing import Any

import numpy as np

from benchmarks import harness
from benchmarks.late_server import serving
from lazyds.storage.remote import RemoteStore
from lazyds.storage.web import CONNECTIONS

NAME, FILE_BYTES, PATIENCE = "data", 64 << 20, 5
Client = Callable[[list[int], int], list[Any]]


def through_urllib3(url: str) -> Client:
    store = RemoteStore(url)
    return lambda starts, size: store.read_ranges([(NAME, at, at + size) for at in starts])


def through_obstore(url: str) -> Client:
    from obstore.store import HTTPStore

    store = HTTPStore.from_url(url, client_options={"allow_http": True})

    # Not `get_ranges`, which would join neighbours and has 10 requests under way.
    async def gather(starts: list[int], size: int) -> list[Any]:
        room = asyncio.Semaphore(CONNECTIONS)

        async def one(start: int) -> Any:
            async with room:
                return await store.get_range_async(NAME, start=start, length=size)

        return await asyncio.gather(*map(one, starts))

    return lambda starts, size: asyncio.run(gather(starts, size))


def after_a_fork(make: Callable[[str], Client], url: str) -> str:
    """What a new client does in a forked child, as in a `DataLoader`'s worker."""
    child = multiprocessing.get_context("fork").Process(target=lambda: make(url)([0, 9], 4))
    child.start()
    child.join(PATIENCE)
    outcomes = {0: "reads", None: f"no answer in {PATIENCE} s"}
    outcome = outcomes.get(child.exitcode, "fails")
    child.kill()
    return outcome


def main() -> None:
    parser = harness.arguments(__doc__)
    parser.add_argument("--delay", type=float, default=0.02, help="seconds added to each request")
    args = parser.parse_args()
    makers = {"urllib3": through_urllib3}
    if find_spec("obstore"):
        makers["obstore"] = through_obstore
    random, count, rows = np.random.default_rng(0), 8 if args.quick else 512, []
    content = random.bytes(FILE_BYTES)

    def rate(client: Client, size: int) -> float:
        starts, pieces = random.integers(0, FILE_BYTES - size, count).tolist(), list[Any]()
        seconds = harness.seconds(lambda: pieces.extend(client(starts, size)))
        for start, piece in zip(starts, pieces, strict=True):
            assert bytes(piece) == content[start : start + size]
        return count / seconds

    with harness.data_folder(args.data) as folder, serving(folder, args.delay) as (url, _):
        (folder / NAME).write_bytes(content)
        clients = {name: make(url) for name, make in makers.items()}
        for size in (4 << 10, 64 << 10, 1 << 20):
            contenders = {name: partial(rate, client, size) for name, client in clients.items()}
            rates = harness.in_turn(contenders, args.rounds)
            rows.append([f"ranges of {size >> 10} KiB a second", *rates.values()])
        rows.append(["after a fork", *(after_a_fork(make, url) for make in makers.values())])
    harness.print_table(f"{CONNECTIONS} requests at once", ["work", *makers], rows)


if __name__ == "__main__":
    main()
