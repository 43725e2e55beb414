"""The `dlt` command: parses arguments, calls the library, and draws its records."""
