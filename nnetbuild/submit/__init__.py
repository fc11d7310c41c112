"""Internal. Handing a recipe to a cluster back end."""
