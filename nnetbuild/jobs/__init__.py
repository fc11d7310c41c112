"""Internal. Commands that run on a cluster back end, and their records."""
