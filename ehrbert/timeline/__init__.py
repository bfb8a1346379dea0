"""Events as flat arrays, person by person, and the windows that are cut from them. Checkpoints carry this."""
