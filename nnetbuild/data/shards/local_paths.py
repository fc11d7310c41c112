"""Locations inside a shard set, such as URL/lexicon.txt, as local paths."""

import dataclasses
from pathlib import Path
from typing import Any, TypeVar, cast

from nnetbuild.data.shards.index import INDEX_FILE
from nnetbuild.data.shards.remote import AccessError
from nnetbuild.data.shards.sets import ShardSet, is_shard_set
from nnetbuild.errors import InputError
from nnetbuild.io.locations import Url, as_location

T = TypeVar("T")


def local_path(location: Path) -> Path:
    """Return a checked local path for a side file or folder of a shard set, fetching it if need be.

    Any other path, and a set's own URL, is returned unchanged.
    """
    location = as_location(location)
    if not isinstance(location, Url):
        _check_if_side_file(location.absolute())
        return location
    shards = _set_around(location)
    root = shards.store.root
    return location if location == root else shards.local(_name_below(root, location))


def with_local_paths(value: T) -> T:
    """Return a copy of a dataclass of settings, such as a recipe, with `local_path` applied."""
    return cast(T, _with_local_paths(value))


def _with_local_paths(value: Any) -> Any:
    if isinstance(value, Path):
        return local_path(value)
    if type(value) in (list, tuple):
        return type(value)(map(_with_local_paths, value))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        names = (field.name for field in dataclasses.fields(value))
        changes = {name: _with_local_paths(getattr(value, name)) for name in names}
        return dataclasses.replace(value, **changes)
    return value


def _check_if_side_file(path: Path) -> None:
    """Compare an absolute path with its checksum, if a set in a folder above it lists it."""
    if is_shard_set(path):
        return
    folder = next(filter(is_shard_set, path.parents), None)
    if folder is None:
        return
    shards = ShardSet.open(folder)
    name = _name_below(folder, path)
    if shards.files_under(name):
        shards.local(name)


def _name_below(root: Path, location: Path) -> str:
    return "/".join(location.parts[len(root.parts) :])


def _set_around(url: Url) -> ShardSet:
    """Return the shard set that is at this URL, or else the nearest one above it."""
    refusal = None
    for folder in (url, *url.parents[:-2]):  # As far as the host or bucket.
        try:
            if shards := ShardSet.find(folder):
                return shards
        except AccessError as error:
            refusal = refusal or error
    raise refusal or InputError(
        f"this is not a shard set or a file in one ({INDEX_FILE} is missing); "
        "check the name, or finish the upload",
        url,
    )
