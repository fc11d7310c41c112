"""The arguments of the commands that manage jobs."""
