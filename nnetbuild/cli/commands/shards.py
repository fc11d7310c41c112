"""The arguments of the commands that make and copy shard sets."""
