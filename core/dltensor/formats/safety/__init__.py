"""Says what loading a file's pickles would run, without running any.

`search` finds the pickles, `trace` follows each through its calls, and `known` sorts the globals.
"""
