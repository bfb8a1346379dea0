"""The release. It stands here too, so that a checkout runs without being installed."""

VERSION = "0.3.0"
