"""A checkpoint's files: reading, checking, writing and uploading them. Checkpoints carry this."""
