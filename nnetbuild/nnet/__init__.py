"""Internal. Components, the checked graph, the plan, the torch module and model files."""
