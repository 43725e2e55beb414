"""Entries in, entries out: the edits that a job can make on the way."""
