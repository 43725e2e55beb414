"""Whole jobs, built from the layers below. Each returns a record and prints nothing."""
