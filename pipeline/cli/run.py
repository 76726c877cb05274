"""Commands that start something: demo, broker and worker."""

import logging
import os
from pathlib import Path
from typing import Annotated, Literal

import typer

from inferlog.pipeline.cli.failures import EXPECTED, exit_status
from inferlog.pipeline.cli.options import BrokerAddress, Config
from inferlog.pipeline.observe.logs import start_logging
from inferlog.pipeline.observe.progress import console
from inferlog.pipeline.settings import load_settings

log = logging.getLogger(__name__)


def demo() -> None:
    """Run the whole loop on a local Kafka broker, into ./inferlog-demo."""
    from inferlog.pipeline.local.demo.run import run_demo

    run_demo(Path("inferlog-demo"))


def broker(
    port: Annotated[int, typer.Option(min=1, max=65535, help="The port on 127.0.0.1.")] = 9092,
    data: Annotated[
        Path | None, typer.Option(help="Where topics are kept; a folder of the user's unless set.")
    ] = None,
) -> None:
    """Run a single-node Apache Kafka on loopback, with our topics, until Ctrl-C."""
    from platformdirs import user_data_path

    from inferlog.pipeline.local.broker import Broker

    # Kept by default: a fresh broker's topics would not be the ones that a store's journal describes.
    folder = data or user_data_path("inferlog") / f"broker-{port}"
    with Broker(folder, port) as running:
        console.print(f"Kafka is ready at {running.address}, with its data in {folder}. Ctrl-C stops it.")
        try:
            running.wait()
        except KeyboardInterrupt:
            console.print("Stopping Kafka.")


def worker(
    broker: BrokerAddress = None,
    store: Annotated[str | None, typer.Option(metavar="URL", help="A folder or an fsspec URL.")] = None,
    config: Config = None,
    drain: Annotated[
        bool, typer.Option("--drain", help="Stop once all that is on the topics is committed.")
    ] = False,
    agent: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="logs, training or labels; can be repeated. All unless set."),
    ] = None,
    http_port: Annotated[int | None, typer.Option(help="Serve /metrics, /healthz and /readyz here.")] = None,
    log_format: Annotated[Literal["plain", "json"] | None, typer.Option(help="Plain unless set.")] = None,
) -> None:
    """Store events as logs, examples as shards and labels as lines, exactly once."""
    settings = load_settings(
        config, broker=broker, store=store, agent=agent or None, http_port=http_port, log_format=log_format
    )
    import uvloop

    from inferlog.pipeline.worker.run import Worker

    start_logging(settings.log_format)
    status = 0
    try:
        uvloop.new_event_loop().run_until_complete(Worker(settings).run(drain))
    except KeyboardInterrupt:  # before anything was read
        status = 130
    except EXPECTED as error:
        log.error("%s", error)
        status = exit_status(error)
    except Exception:
        log.exception("the worker failed; what is not committed is still in Kafka")
        status = 1
    # A thread may hang in a call to a dead store, and a normal exit would wait for it.
    os._exit(status)
