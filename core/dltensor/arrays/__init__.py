"""Lazy arrays that are read by box, the sinks that take boxes, and entries with their labels."""
