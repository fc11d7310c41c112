"""The commands `shard`, `upload` and `verify`."""

import os
from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path

from nnetbuild.data.corpus import Corpus, read_corpora
from nnetbuild.data.shards.choosing_side_files import single_file, walk
from nnetbuild.data.shards.index import File, Index
from nnetbuild.data.shards.local_paths import local_path
from nnetbuild.data.shards.packing import make_shards
from nnetbuild.data.shards.sets import ShardSet
from nnetbuild.data.shards.settings import format_size
from nnetbuild.data.shards.store import Store
from nnetbuild.data.shards.transfer import upload, verify
from nnetbuild.errors import InputError
from nnetbuild.io.locations import parse_location
from nnetbuild.model_dir import side_files


def run_shard(arguments: Namespace) -> None:
    """Pack corpora, and the files that travel with them, into a shard set."""
    if arguments.num_shards is None:
        raise InputError("give --num-shards; aim for 100 MB to 1 GB each", "nnetbuild shard")
    corpora = read_corpora(
        arguments.data,
        prefer_audio=arguments.audio,
        allow_pipes=arguments.allow_pipes,
        channel=arguments.channel,
    )
    for corpus in corpora:
        if arguments.audio and corpus.has_features:
            raise InputError("--audio is given, but there are only features here", corpus.path)
    files = _side_files(arguments, corpora)
    index = make_shards(corpora, arguments.out, arguments.num_shards, files, force=arguments.force)
    print(f"{arguments.out}: {_summary(index)}")


def run_upload(arguments: Namespace) -> None:
    """Send a store the files of a shard set that it lacks."""
    shards = ShardSet.open(parse_location(arguments.shards))
    url = parse_location(arguments.url)
    sent = upload(shards, Store(url), arguments.jobs, force=arguments.force)
    skipped = len(shards.index.everything) + 1 - len(sent)  # The 1 is the index.
    print(f"{url}: sent {len(sent)} files ({_total_size(sent)}); {skipped} were there already")


def run_verify(arguments: Namespace) -> None:
    """Check every file of a shard set against its checksum."""
    shards = ShardSet.open(parse_location(arguments.url))
    if problems := verify(shards, arguments.jobs):
        count = f"{len(problems)} of {len(shards.index.everything)} files are bad"
        raise InputError("\n".join([*problems, f"{count}; upload a good copy to repair them"]))
    print(f"{shards.store.root}: intact; {_summary(shards.index)}")


def _side_files(arguments: Namespace, corpora: Sequence[Corpus]) -> list[tuple[str, Path]]:
    """Return the files that the options name, each with its name in the set."""
    single = {"lexicon.txt": arguments.lexicon, "lm.arpa": arguments.lm, "tree": arguments.tree}
    files = [single_file(name, path) for name, path in single.items() if path]
    if arguments.lang:
        files += side_files.lang_files(arguments.lang)
    if arguments.graph:
        files += side_files.graph_files(arguments.graph)
    if arguments.ali:
        files += side_files.alignment_files(arguments.ali, corpora)
    for name, path in map(_name_and_path, arguments.side):
        files += walk(name, path)
    return files + side_files.feature_options_files(corpora)


def _name_and_path(text: str) -> tuple[str, Path]:
    """Return what a value of `--side` means, which is NAME=PATH or only PATH."""
    name, equals, rest = text.partition("=")
    if equals and not os.path.exists(text):
        return name, local_path(parse_location(rest))
    path = local_path(parse_location(text))
    return os.path.basename(os.path.abspath(path)), path


def _total_size(files: Sequence[File]) -> str:
    return format_size(sum(file.size for file in files))


def _summary(index: Index) -> str:
    utterances = sum(shard.utterances for shard in index.shards)
    duration = sum(shard.duration for shard in index.shards)
    length = f"{duration / 3600:.2f} hours" if index.kind == "audio" else f"{duration:.0f} frames"
    shards = f"{len(index.shards)} shards of {index.kind}"
    return f"{shards}, {utterances} utterances, {length}, {_total_size(index.everything)}"
