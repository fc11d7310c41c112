"""Internal. Corpora in each format, their audio and features, shard sets and minibatches."""
