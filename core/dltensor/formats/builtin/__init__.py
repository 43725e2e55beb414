"""One module or package for each row of `formats/registry.py`. None imports another."""
