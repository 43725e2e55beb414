"""Bytes in and out: sources, zip archives, and output that appears whole or not at all."""
