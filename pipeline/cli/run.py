"""Commands that start a process: demo, broker, worker, proxy and collect."""

import logging
import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from inferlog.client.spool import DEFAULT_MAX_BYTES, SpoolSettings, spool_root
from inferlog.pipeline.cli.failures import EXPECTED, exit_status
from inferlog.pipeline.cli.options import BrokerAddress, Config, read_token, size_option
from inferlog.pipeline.errors import SetupError
from inferlog.pipeline.observe.logs import start_logging
from inferlog.pipeline.observe.progress import console
from inferlog.pipeline.settings import load_settings
from inferlog.schemas.limits import MAX_MESSAGE_BYTES, MAX_NAME_BYTES
from inferlog.schemas.messages.half import MAX_BODY_BYTES

if TYPE_CHECKING:
    from inferlog.client.recording import Recorder
    from inferlog.pipeline.capture.proxying import Proxy
    from inferlog.pipeline.capture.upstream import Upstream

log = logging.getLogger(__name__)


def _size(text: str | int) -> int:
    return size_option(text, 1000, "a size of 1kB or more, such as 1MB or 32MiB")


def _body_size(text: str | int) -> int:
    if (size := _size(text)) > MAX_MESSAGE_BYTES:
        raise typer.BadParameter("a worker takes no more than 32MiB")
    return size


def _model_name(name: str) -> str | None:
    """An empty name counts as none, because a template with an unset variable can't leave the flag out."""
    if not name.isprintable() or len(name.encode()) > MAX_NAME_BYTES:
        raise typer.BadParameter(f"a model's name is text of up to {MAX_NAME_BYTES} bytes")
    return name or None


def _of_capture(metavar: str, text: str, **more: Any) -> Any:
    return typer.Option(metavar=metavar, help=text, rich_help_panel="Capturing", **more)


Port = Annotated[int, _of_capture("N", "The port to listen on.", min=1, max=65535)]
Host = Annotated[str, _of_capture("ADDRESS", "The address to listen on.")]
Model = Annotated[
    str | None, _of_capture("NAME", "Log every call under this model name.", parser=_model_name)
]
MaxBody = Annotated[
    int,
    _of_capture(
        "SIZE", "A larger body is logged only as its size and hash.", parser=_body_size, show_default="32MiB"
    ),
]
MaxQueue = Annotated[
    int,
    _of_capture(
        "SIZE",
        "Memory limit. Open calls, outgoing messages and messages the disk refused each get this much.",
        parser=_size,
        show_default="32MiB",
    ),
]
Spool = Annotated[
    Path | None,
    _of_capture(
        "DIR",
        "The spool is the folder where messages wait for Kafka.",
        show_default="~/.local/state/inferlog/spool",
    ),
]
MaxSpool = Annotated[
    int,
    _of_capture(
        "SIZE",
        "When the spool holds this much, further calls are not logged.",
        parser=_size,
        show_default="1GiB",
    ),
]
Compression = Annotated[
    Literal["none", "gzip", "lz4", "snappy", "zstd"],
    _of_capture("KIND", "Compress Kafka messages with none, gzip, lz4, snappy or zstd."),
]
HttpPort = Annotated[
    int | None, typer.Option(metavar="N", help="Serve /metrics, /healthz and /readyz on this port.")
]


def demo() -> None:
    """Show inferlog at work on simulated calls and a local Kafka. Each run replaces ./inferlog-demo."""
    from inferlog.pipeline.local.demo.run import run_demo

    run_demo(Path("inferlog-demo"))


def broker(
    port: Annotated[int, typer.Option(min=1, max=65535, help="The port on 127.0.0.1.")] = 9092,
    data: Annotated[
        Path | None,
        typer.Option(
            help="The folder that keeps the topics between runs.", show_default="in the user's data folder"
        ),
    ] = None,
) -> None:
    """Run a local Apache Kafka with inferlog's three topics, of 4 partitions each, until Ctrl-C."""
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
    store: Annotated[
        str | None, typer.Option(metavar="URL", help="The folder or fsspec URL to write to.")
    ] = None,
    config: Config = None,
    drain: Annotated[
        bool, typer.Option("--drain", help="Stop once everything that was in Kafka at the start is stored.")
    ] = False,
    agent: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME",
            help="Run only this agent (part of the worker): logs, training or labels. Repeatable.",
        ),
    ] = None,
    http_port: HttpPort = None,
    log_format: Annotated[
        Literal["plain", "json"] | None,
        typer.Option(help="The format of the worker's own log.", show_default="plain"),
    ] = None,
) -> None:
    """Copy calls, training examples and labels from Kafka to the store, exactly once."""
    settings = load_settings(
        config, broker=broker, store=store, agent=agent or None, http_port=http_port, log_format=log_format
    )
    import uvloop

    from inferlog.pipeline.worker.run import Worker

    start_logging(settings.log_format)
    if config is None and Path("inferlog.toml").exists():
        log.warning("inferlog.toml is not read, so none of its rules apply; pass --config inferlog.toml")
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


def proxy(
    upstream: Annotated[
        str, typer.Option(metavar="URL", help="The model server's URL (http, https, grpc or grpcs).")
    ],
    port: Port,
    broker: BrokerAddress = None,
    model: Model = None,
    host: Host = "127.0.0.1",
    route: Annotated[
        list[str] | None,
        typer.Option(metavar="PATTERN", help="Log only matching paths, such as /v1/*. Repeatable."),
    ] = None,
    tag_header: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="Log this request header as a tag. Repeatable."),
    ] = None,
    sample_pct: Annotated[
        float,
        typer.Option(min=0, max=100, metavar="PCT", help="Log this percentage of calls, chosen by id."),
    ] = 100,
    spool: Spool = None,
    max_spool: MaxSpool = DEFAULT_MAX_BYTES,
    max_body: MaxBody = MAX_BODY_BYTES,
    max_queue: MaxQueue = 32 * 2**20,
    compression: Compression = "gzip",
    http_port: HttpPort = None,
    config: Config = None,
) -> None:
    """Forward calls to an HTTP or gRPC model server, and log them."""
    import uvloop

    from inferlog.client.recording import Recorder
    from inferlog.client.sampling import Sample, Sampler
    from inferlog.pipeline.capture.proxying import run_proxy
    from inferlog.pipeline.capture.source import CaptureSource
    from inferlog.pipeline.capture.upstream import Upstream

    settings = load_settings(config, broker=broker, http_port=http_port)
    server = Upstream(upstream)
    source = CaptureSource(
        settings, compression, max_queue, SpoolSettings(spool_root(spool or True), max_spool)
    )
    try:
        sampler = None if sample_pct == 100 else Sampler(Sample(sample_pct))
        recorder = Recorder(
            source.producer,
            source.topic,
            max_body,
            lambda _: sampler,
            model=model,
            service="default" if server.is_local else server.host[:MAX_NAME_BYTES],
            routes=route or (),
            tag_headers=tag_header or (),
        )
    except ValueError as error:
        raise SetupError(str(error)) from None
    start_logging(settings.log_format)
    uvloop.run(run_proxy(_proxy_for(server, recorder), source, server, recorder, host, port))


def _proxy_for(upstream: "Upstream", recorder: "Recorder") -> "Proxy":
    if not upstream.is_grpc:
        from inferlog.pipeline.capture.proxy import HttpProxy

        return HttpProxy(upstream, recorder)
    upstream.require_grpc()
    from inferlog.pipeline.capture.grpc_proxy import GrpcProxy

    return GrpcProxy(upstream, recorder)


def collect(
    port: Port,
    broker: BrokerAddress = None,
    model: Model = None,
    host: Host = "127.0.0.1",
    token_file: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Require the bearer token that this file holds."),
    ] = None,
    max_request: Annotated[
        int,
        typer.Option(
            parser=_size, metavar="SIZE", show_default="32MiB", help="Answer larger requests with status 413."
        ),
    ] = 32 * 2**20,
    spool: Spool = None,
    max_spool: MaxSpool = DEFAULT_MAX_BYTES,
    max_body: MaxBody = MAX_BODY_BYTES,
    max_queue: MaxQueue = 32 * 2**20,
    compression: Compression = "gzip",
    http_port: HttpPort = None,
    config: Config = None,
) -> None:
    """Receive calls from KServe's logger, other CloudEvents and labels over HTTP."""
    import uvloop

    from inferlog.pipeline.capture.collector import Collector
    from inferlog.pipeline.capture.source import CaptureSource

    settings = load_settings(config, broker=broker, http_port=http_port)
    token = read_token(token_file).encode() if token_file else b""
    source = CaptureSource(
        settings, compression, max_queue, SpoolSettings(spool_root(spool or True), max_spool)
    )
    collector = Collector(
        source, model=model, token=token, max_body_bytes=max_body, max_request_bytes=max_request
    )
    start_logging(settings.log_format)
    uvloop.run(collector.run(host, port))
