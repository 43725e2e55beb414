"""`convert`: plan from the headers, write to a staging folder, verify, publish."""
