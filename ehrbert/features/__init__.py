"""What a model reads of a history: tokens, summaries and a Gaussian process. Checkpoints carry this."""
