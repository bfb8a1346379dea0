"""From a model's outputs to the table of forecasts. Checkpoints carry this."""
