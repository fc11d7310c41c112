"""Internal. Natural gradient, max-change, constraints and schedules."""
