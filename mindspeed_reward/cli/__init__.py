"""The `mindspeed-reward` command: its subcommands, its notices and its exit statuses."""

import functools
import logging
import os
import signal
import sys
from collections.abc import Callable
from importlib import import_module
from typing import Annotated, Any

import typer

from mindspeed_reward.cli.terminal import NoticeHandler, say
from mindspeed_reward.errors import RefusedError, RewardError

EXIT_ERROR = 1
EXIT_REFUSED = 2
# Also for a trick that pays in `audit`, and for an accuracy below `--fail-under`.
EXIT_ROWS_FAILED = 3

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)


def _print_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(f"mindspeed-reward {version('mindspeed-reward')}")
        raise typer.Exit


@app.callback(context_settings={"help_option_names": ["-h", "--help"]})
def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version and exit.")
    ] = False,
) -> None:
    """Rewards for RL training of language models, from reward models, rules and judges."""


def _with_exit_statuses(command: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(command)
    def run(**options: Any) -> None:
        logger = logging.getLogger("mindspeed_reward")
        notices = NoticeHandler(logging.WARNING)
        logger.addHandler(notices)
        try:
            command(**options)
            sys.stdout.flush()
        except BrokenPipeError:
            # The reader, such as `head`, has had enough. Python would complain again as it exits.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            raise typer.Exit(EXIT_ERROR) from None
        except KeyboardInterrupt:
            say("Interrupted.")
            raise typer.Exit(EXIT_ERROR) from None
        except (RewardError, OSError) as error:
            say(f"Error: {error}")
            raise typer.Exit(EXIT_REFUSED if isinstance(error, RefusedError) else EXIT_ERROR) from None
        finally:
            logger.removeHandler(notices)

    return run


for _name in ("score", "explain", "eval", "audit", "select", "fit", "serve", "launch", "doctor", "bench"):
    _module = import_module(f"{__name__}.{_name}")
    app.command(_name, context_settings=getattr(_module, "CONTEXT", None))(_with_exit_statuses(_module.command))


def main() -> None:
    # A scheduler's SIGTERM or a closed terminal unwinds a command as Ctrl-C does, so that its children end with it.
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) is signal.SIG_DFL:
            signal.signal(number, signal.default_int_handler)
    # Libraries add handlers to the root logger, which would print each notice a second time.
    logging.getLogger("mindspeed_reward").propagate = False
    app(prog_name="mindspeed-reward")
