"""How stored tensors stand for the tensors that are meant: a module for each scheme."""
