"""Containers and encodings that more than one format uses."""
