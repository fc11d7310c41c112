"""Fetching from a store what will be read soon, while earlier items are in use."""

from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Generic, NamedTuple, TypeVar

from nnetbuild.data.shards.cache import lease
from nnetbuild.data.shards.index import File, Slice
from nnetbuild.data.shards.sets import Member
from nnetbuild.data.shards.settings import cache_size
from nnetbuild.data.shards.store import Store

Item = TypeVar("Item")

_THREADS = 4
_SHARE_OF_CACHE = 4  # A quarter of it may be fetched ahead.


class _Coming(NamedTuple, Generic[Item]):
    item: Item
    fetches: list[Future[None]]
    size: int  # Of the files that no earlier item needs.


def fetched_ahead(
    items: Iterable[Item], members_of: Callable[[Item], Iterable[Member]], most_ahead: int = 512
) -> Generator[Item, None, None]:
    """Yield each item once its members are in the cache, while those of later ones are fetched."""
    room = budget = cache_size() // _SHARE_OF_CACHE
    fetches: dict[File, Future[None]] = {}
    coming: deque[_Coming[Item]] = deque()
    pool = ThreadPoolExecutor(_THREADS)
    try:
        for item in items:
            # A shard beyond the budget is left to its reader, who first lets go of the last one.
            stores = {
                file: member.shards.store
                for member in members_of(item)
                for file in member.files_to_fetch()
                if file.size <= budget or isinstance(file, Slice)
            }
            new_files = [file for file in stores if file not in fetches]
            size = sum(file.size for file in new_files)
            while coming and (size > room or len(coming) >= most_ahead):
                room += coming[0].size
                yield _arrived(coming.popleft())
            for file in new_files:
                fetches[file] = pool.submit(_fetch, stores[file], file)
            coming.append(_Coming(item, [fetches[file] for file in stores], size))
            room -= size
        while coming:
            yield _arrived(coming.popleft())
    finally:
        pool.shutdown(cancel_futures=True)


def _fetch(store: Store, file: File) -> None:
    lease(store, [file]).close()


def _arrived(coming: _Coming[Item]) -> Item:
    for fetch in coming.fetches:
        fetch.result()
    return coming.item
