"""Pickles, as PyTorch, joblib and NumPy's files hold them. Nothing in one is imported or called.

`parser` makes inert `nodes`, `tensors` and the `*_objects` modules give calls their meaning, and
`naming` walks the result.
"""
