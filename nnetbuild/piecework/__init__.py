"""Long work on a corpus, done in pieces that workers share and that outlive a killed run."""
