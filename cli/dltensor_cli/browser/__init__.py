"""The full-screen browser of `dlt browse`. Only this package imports Textual."""
