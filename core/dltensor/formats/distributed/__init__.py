"""Checkpoints that are folders of ranks, read as whole tensors. They are never written.

Each module offers `read_folder(folder, names, open_file)`, and builds on the built-in formats.
"""
