"""What several test modules share. conftest.py loads the fixtures among it."""
