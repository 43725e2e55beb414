"""File formats: one table (`registry.py`), and a module in `builtin/` for each of its rows."""
