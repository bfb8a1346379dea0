"""From rows as people write them to the one clean event table. Checkpoints carry this, and it needs no torch."""
