"""The network, its configuration and its processor. Checkpoints carry this."""
