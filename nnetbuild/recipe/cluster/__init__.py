"""Jobs: recipes that run in the background, here or on a cluster."""
