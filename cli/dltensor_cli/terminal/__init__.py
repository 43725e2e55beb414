"""Output to a terminal or a pipe: lines, columns, progress, JSON and errors."""
