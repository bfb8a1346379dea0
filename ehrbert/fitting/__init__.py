"""All that is fitted without a `Trainer`."""
