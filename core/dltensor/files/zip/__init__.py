"""Zip archives, read in place and written by many threads."""
