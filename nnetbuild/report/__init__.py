"""A work directory as one HTML page, and a network as a drawing."""
