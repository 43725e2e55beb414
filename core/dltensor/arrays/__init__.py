"""Lazy arrays that are read by box, the sinks that take boxes, and the choice of boxes."""
