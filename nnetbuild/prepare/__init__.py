"""Internal. Checking a user's corpus, and writing a recipe that suits it."""
