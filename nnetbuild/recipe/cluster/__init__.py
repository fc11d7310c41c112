"""Internal. The path by which a job from an earlier release starts. Jobs are in `jobs`."""
