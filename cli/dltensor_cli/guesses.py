"""What people try, from other tools, that no likeness of spelling would lead to ours."""

from collections.abc import Sequence

_COMMANDS = {
    "inspect": ("info", "ls", "list", "describe", "stats", "hash"),
    "show": ("cat", "head", "print", "view", "plot"),
    "check": ("verify", "validate"),
    "diff": ("compare", "cmp"),
    "convert": ("cast", "quantize", "export", "extract"),
    "convert IN... -o OUT": ("merge",),
    "convert IN OUT --shard-size 5GB": ("shard", "split"),
}
_OPTIONS = {
    "--force": ("--overwrite", "--yes", "-y"),
    "--to FORMAT, or --from FORMAT": ("--format",),
    "--dtype float16": ("--half", "--fp16"),
    "--dtype bfloat16": ("--bf16",),
    "--dtype q8_0": ("--quantize",),
    "--meta KEY=VALUE": ("--metadata",),
    "--shard-size SIZE": ("--max-shard-size",),
    "--threads N": ("--jobs", "-j"),
}


def meant(args: Sequence[str], unknown_option: str | None) -> str | None:
    """What to type instead, for a command line that did not parse."""
    for ours, theirs in _COMMANDS.items():
        if args and args[0] in theirs:
            return f"dlt {ours}"
    if args and args[0] == "convert":
        return next((ours for ours, theirs in _OPTIONS.items() if unknown_option in theirs), None)
    return None
