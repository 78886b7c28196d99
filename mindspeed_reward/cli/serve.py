"""`mindspeed-reward serve`."""

from contextlib import suppress
from typing import Annotated, Any

import typer

from mindspeed_reward.cli import options
from mindspeed_reward.cli.terminal import say
from mindspeed_reward.errors import ConfigError, import_extra


@options.with_model_flags
def command(
    config: options.Config = None,
    model: options.Model = None,
    teacher: Annotated[
        str | None,
        typer.Option("--teacher", metavar="NAME", help="One teacher, by hub name or folder, in place of -c."),
    ] = None,
    host: Annotated[str, typer.Option("--host", metavar="HOST", help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, metavar="N", help="0 takes any free port.")] = 8000,
    token: Annotated[
        str | None,
        typer.Option(
            "--token",
            envvar="MINDSPEED_REWARD_TOKEN",
            metavar="TEXT",
            help="Require this bearer token. Prefer the variable: other users can see a command line.",
        ),
    ] = None,
    max_body_mb: Annotated[int, typer.Option(min=1, metavar="N", help="The largest request body.")] = 64,
    max_reply_mb: Annotated[int, typer.Option(min=1, metavar="N", help="The largest reply of a teacher.")] = 1024,
    max_queue: Annotated[
        int, typer.Option(min=1, metavar="N", help="The most responses accepted and not yet answered.")
    ] = 65536,
    **flags: Any,
) -> None:
    """Score over HTTP, until SIGTERM or Ctrl-C."""
    for module in ("fastapi", "uvicorn", "prometheus_client"):
        import_extra(module, "serve", "`serve`")
    from mindspeed_reward.pipeline.config import load_config
    from mindspeed_reward.server.admission import Backlog
    from mindspeed_reward.server.lifecycle import listen, serve

    if token is not None and not (token := token.strip()):
        raise ConfigError("The token is empty. Give one, or leave out --token and MINDSPEED_REWARD_TOKEN.")
    if teacher is None:
        settings = options.pipeline_config(config, model, **flags)
    elif config is not None or model is not None:
        raise ConfigError("--teacher cannot be used with -c or --model. Add a scorer of `type: teacher` to a config.")
    else:
        scorer = {"type": "teacher", "model": teacher, **options.engine_settings(**flags)}
        settings = load_config({"scorers": {"teacher": scorer}})
    # A signal while the scorers load is a clean stop too: nothing has been accepted.
    with listen(host, port) as listener, suppress(KeyboardInterrupt):
        serve(listener, settings, Backlog(max_body_mb, max_queue, max_reply_mb), token, say, teacher)
