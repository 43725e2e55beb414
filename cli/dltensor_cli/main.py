"""The entry point: builds the application, and turns every failure into an exit code."""

import copy
import gc
import importlib
import os
import signal
import sys
from collections.abc import Iterable
from typing import Any, NoReturn

import typer
from typer.core import TyperCommand

import dltensor
from dltensor.files import isolation
from dltensor.model.errors import DltError, UsageError, from_foreign_error
from dltensor_cli.options import DEBUG, finished, flag
from dltensor_cli.terminal import output
from dltensor_cli.terminal.screen import stdout

_GROUPS = {
    "Look at files": ("inspect", "browse", "show", "check", "diff"),
    "Write files": ("convert", "formats"),
    "Memory and devices": ("load", "alloc", "free", "devices", "bench"),
}
COMMANDS = {name: group for group, names in _GROUPS.items() for name in names}

# Newer typer carries its own copy of click, so the class has no one name to import it by.
_ParserError = next(cls for cls in typer.BadParameter.__mro__ if cls.__name__ == "ClickException")

# Our words for those of other tools, which no spelling correction would find.
_COMMAND_SYNONYMS = {
    "inspect": ("info", "ls", "list", "describe", "stats", "hash"),
    "show": ("cat", "head", "print", "view", "plot"),
    "check": ("verify", "validate"),
    "diff": ("compare", "cmp"),
    "convert": ("cast", "quantize", "export", "extract"),
    "convert IN... -o OUT": ("merge",),
    "convert IN... -o OUT --average": ("average", "soup"),
    "convert IN... -o OUT --concat AXIS": ("concat", "join", "stack"),
    "convert IN OUT --shard-size 5GB": ("shard", "split"),
}
_CONVERT_SYNONYMS = {
    "--force": ("--overwrite", "--yes", "-y"),
    "--to FORMAT, or --from FORMAT": ("--format",),
    "--dtype float16": ("--half", "--fp16"),
    "--dtype bfloat16": ("--bf16",),
    "--dtype q8_0, with a .gguf output": ("--quantize",),
    "--meta KEY=VALUE": ("--metadata",),
    "--shard-size SIZE": ("--max-shard-size",),
    "--threads N": ("--jobs", "-j"),
}


def _show_version(asked: bool) -> None:
    if asked:
        from dltensor.kernels import native

        print(f"dlt {dltensor.__version__} (kernels: {native.chosen()})")
        raise typer.Exit


def _root(
    context: typer.Context,
    version: bool = flag("--version", "Show the version.", callback=_show_version, is_eager=True),
    debug: bool = DEBUG,
) -> None:
    """Inspect, convert, load, allocate and benchmark tensors, with no ML framework.

    \b
    Examples:
      dlt model.safetensors                        what is in it?
      dlt browse model/                            explore it
      dlt convert model.pt model.gguf --dtype f16  change its format and type
      dlt convert --help                           a command's options
    """
    if context.invoked_subcommand is None:
        print(context.get_help(), end="")


class _Command(TyperCommand):
    """A command whose help has no braces around its arguments, and no `<str>` beside them."""

    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        return [piece.strip("{}") for piece in super().collect_usage_pieces(ctx)]

    def format_help(self, ctx: Any, formatter: Any) -> None:
        for each in (each for each in self.params if each.param_type_name == "argument"):
            each.type = copy.copy(each.type)
            vars(each.type)["get_metavar"] = lambda *_, **__: ""
        super().format_help(ctx, formatter)


def build_app(names: Iterable[str] = COMMANDS) -> typer.Typer:
    app = typer.Typer(
        context_settings={"help_option_names": ["-h", "--help"]},
        pretty_exceptions_enable=False,
        rich_markup_mode="rich",
    )
    app.callback(invoke_without_command=True)(_root)
    for name in names:
        command = importlib.import_module(f"dltensor_cli.commands.{name}").command
        app.command(name, cls=_Command, rich_help_panel=COMMANDS[name])(finished(command))
    return app


def _spelled_out(args: list[str]) -> list[str]:
    """Expand `dlt FILE` and `dlt help COMMAND`, and move a leading `--quiet` to its command."""
    first = args[0] if args else "--"
    if first == "help":
        return [*args[1:2], "--help"]
    if first in ("-q", "--quiet") and (rest := _spelled_out(args[1:])) and rest[0] in COMMANDS:
        return [rest[0], first, *rest[1:]]
    is_word = first in COMMANDS or (first.startswith("-") and first != "-")
    is_path = os.path.exists(first) or first == "-" or not set(first).isdisjoint("./")
    return ["inspect", *args] if is_path and not is_word else args


def run(args: list[str]) -> int:
    """Run one command line and return its exit code."""
    args = _spelled_out(args)
    options = args[: args.index("--")] if "--" in args else args
    try:
        # Building only the command that was named keeps start-up short.
        app = build_app(args[:1] if args and args[0] in COMMANDS else COMMANDS)
        code = app(args=args, standalone_mode=False)
        stdout().flush()
    except (KeyboardInterrupt, typer.Abort):
        code = output.INTERRUPTED
    except Exception as error:
        if "--debug" in options:
            import traceback

            traceback.print_exc()
        output.report(_as_dlt_error(error, args), as_json="--json" in options)
        return output.FAILED
    if code == output.INTERRUPTED:
        output.report_interruption(as_json="--json" in options)
    return int(code or 0)


def _as_dlt_error(error: Exception, args: list[str]) -> DltError:
    if isinstance(error, _ParserError):
        return UsageError(_usage_message(error, args[0] if args else ""))
    return from_foreign_error(error)


def _usage_message(error: Any, name: str) -> str:
    """Explain the parser's `error`. `name` is the first word of the command line."""
    option = getattr(error, "option_name", None)
    for ours, theirs in _COMMAND_SYNONYMS.items():
        if name in theirs:
            return f"there is no {option or name}; use dlt {ours}"
    for ours, theirs in _CONVERT_SYNONYMS.items():
        if name == "convert" and option in theirs:
            return f"there is no {option}; use {ours}"
    command = f"dlt {name}" if name in COMMANDS else "dlt"
    message = " ".join(error.format_message().split())
    return f"{message}{'' if message[-1:] in '.?)' else '.'} See `{command} --help`."


def main() -> NoReturn:
    # A scheduler's SIGTERM or a closed terminal should clean up just as Ctrl-C does.
    for name in ("SIGTERM", "SIGHUP"):
        number = getattr(signal, name, None)
        if number and signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, signal.default_int_handler)
    for name in ("stdout", "stderr"):
        if getattr(sys, name) is None:  # closed by whoever started us
            setattr(sys, name, open(os.devnull, "w", encoding="utf-8"))  # noqa: SIM115
        getattr(sys, name).reconfigure(errors="backslashreplace")
    isolation.is_allowed = "--debug" not in sys.argv
    # Nothing here multiplies matrices, and starting BLAS's threads slows numpy's import.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    # Headers make many long-lived objects and few cycles, so collections would find nothing.
    gc.set_threshold(100_000)
    code = run(sys.argv[1:])
    gc.freeze()
    sys.exit(code)
