"""Bytes to bytes: compression and checksums."""
