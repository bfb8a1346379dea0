"""What the scripts in `examples/` are written with."""
