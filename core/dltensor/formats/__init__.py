"""File formats: one table (`table.py`), and one module for each of its rows."""
