"""Shard sets: a corpus as tar files with an index, on a disk or in a store."""
