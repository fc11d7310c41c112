"""Internal. The commands: the only place that prints errors or exits."""
