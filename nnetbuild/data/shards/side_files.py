"""Locations inside a shard set, such as URL/lexicon.txt, as local paths."""

import dataclasses
from pathlib import Path
from typing import Any, TypeVar, cast

from nnetbuild.data.shards.index import INDEX_FILE
from nnetbuild.data.shards.sets import ShardSet, is_shard_set
from nnetbuild.data.shards.store import AccessError
from nnetbuild.errors import InputError
from nnetbuild.io.locations import Url, as_location

T = TypeVar("T")


def local_path(location: Path) -> Path:
    """Fetch and check a side file or folder. Any other path, and a set's own URL, is unchanged."""
    location = as_location(location)
    if isinstance(location, Url):
        shards = _set_around(location)
        root = shards.store.root
        return location if location == root else shards.local("/".join(_below(root, location)))
    whole = location.absolute()
    if not is_shard_set(whole) and (folder := next(filter(is_shard_set, whole.parents), None)):
        shards, name = ShardSet.open(folder), "/".join(_below(folder, whole))
        if shards.files_under(name):
            shards.local(name)
    return location


def with_local_paths(value: T) -> T:
    """Apply `local_path` throughout a dataclass of settings, such as a recipe."""
    if isinstance(value, Path):
        return cast(T, local_path(value))
    if type(value) in (list, tuple):
        return cast(T, type(cast(Any, value))(map(with_local_paths, cast(Any, value))))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        names = (field.name for field in dataclasses.fields(value))
        return dataclasses.replace(value, **{n: with_local_paths(getattr(value, n)) for n in names})
    return value


def _below(root: Path, location: Path) -> tuple[str, ...]:
    return location.parts[len(root.parts) :]


def _set_around(url: Url) -> ShardSet:
    refusal = None
    for folder in (url, *url.parents[:-2]):  # Down to the host or bucket.
        try:
            if found := ShardSet.find(folder):
                return found
        except AccessError as error:
            refusal = refusal or error
    raise refusal or InputError(
        f"this is not a shard set or a file in one ({INDEX_FILE} is missing); "
        "check the name, or finish the upload",
        url,
    )
