"""Settings: flags first, then INFERLOG_* variables, then a TOML file."""

import logging
import os
import re
import tomllib
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    ByteSize,
    ConfigDict,
    Field,
    FilePath,
    SecretStr,
    ValidationError,
    field_validator,
    model_validator,
)
from pydantic_settings import BaseSettings, EnvSettingsSource, SettingsConfigDict, SettingsError

from inferlog.agents.logs.settings import ModelSettings
from inferlog.agents.training.settings import DatasetSettings
from inferlog.pipeline.errors import SetupError
from inferlog.pipeline.store.layout import DEFAULT_LOG_FOLDER, Source, check_log_folder
from inferlog.pipeline.store.store import StorageSettings
from inferlog.pipeline.streams import LABELS, LOGS, STREAMS, TRAINING, AgentName

log = logging.getLogger(__name__)
_PREFIX = "inferlog_"
_TABLE_NAME = re.compile(rf"{_PREFIX}(models|datasets)__(.+?)(?=__|$)", re.IGNORECASE)
# Kubernetes sets these for each Service, and ours are called inferlog-*.
_SERVICE_LINK = re.compile(r".*_(?:SERVICE_(?:HOST|PORT\w*)|PORT(?:_\d+_(?:TCP|UDP)\w*)?)")
_OLD_LABELS_TOPIC = (
    f" In this case 0.2 read labels from {LABELS.topic}-2."
    f' To go on with that, set labels.topics = ["{LABELS.topic}-2"].'
)


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid")


class OAuthSettings(Section):
    token_url: str | None = Field(None, repr=False, description="An OIDC provider's token endpoint.")
    client_id: str | None = Field(default=None, description="The OIDC client's id.")
    client_secret: SecretStr | None = Field(default=None, description="The OIDC client's secret.")
    scope: str | None = Field(default=None, description="The scope to request.")
    audience: str | None = Field(default=None, description="The audience to request.")
    extensions: dict[str, str] = Field(default={}, description="A table of SASL extensions.")
    ca_file: FilePath | None = Field(
        default=None, description="The certificate authority for the token endpoint."
    )
    msk_region: str | None = Field(
        default=None, description="Log in to Amazon MSK with IAM in this region. Needs `inferlog[msk]`."
    )
    token_file: FilePath | None = Field(
        default=None, description="A file with a token, read for each new connection."
    )

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        if sum(map(bool, (self.token_url, self.msk_region, self.token_file))) != 1:
            raise ValueError("give one of token_url, msk_region and token_file")
        idle = [name for name, value in self if value and name not in ("msk_region", "token_file")]
        if idle and not self.token_url:
            raise ValueError(f"{', '.join(idle)} can be set only with token_url")
        return self


class KafkaSettings(Section):
    tls: bool = Field(
        default=False, description="Use TLS. Setting `ca_file` or `cert_file` also turns it on."
    )
    ca_file: FilePath | None = Field(
        default=None, description="The certificate authority to trust instead of the system's."
    )
    cert_file: FilePath | None = Field(default=None, description="The client's certificate, for mutual TLS.")
    key_file: FilePath | None = Field(default=None, description="The certificate's private key.")
    key_password: SecretStr | None = Field(default=None, description="The key's password.")
    sasl_mechanism: Literal["PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512", "OAUTHBEARER"] | None = Field(
        default=None, description="How to log in: `PLAIN`, `SCRAM-SHA-256`, `SCRAM-SHA-512` or `OAUTHBEARER`."
    )
    username: str | None = Field(default=None, description="The SASL user.")
    password: SecretStr | None = Field(default=None, description="The SASL password.")
    oauth: OAuthSettings | None = Field(
        default=None,
        description="This table turns on SASL OAUTHBEARER. "
        "Set one of `token_url`, `msk_region` and `token_file`.",
    )
    session_timeout: float = Field(
        15,
        ge=1,
        le=30,
        description="How long a silent worker keeps its partitions: 1 to 30, within the broker's limits.",
    )

    @model_validator(mode="after")
    def _complete(self) -> Self:
        if self.oauth or self.sasl_mechanism == "OAUTHBEARER":
            if (
                not self.oauth
                or self.sasl_mechanism not in (None, "OAUTHBEARER")
                or self.username
                or self.password
            ):
                raise ValueError("OAUTHBEARER and [kafka.oauth] go together, with no username or password")
        elif len({self.sasl_mechanism is None, self.username is None, self.password is None}) > 1:
            raise ValueError("sasl_mechanism, username and password go together")
        if self.key_file and not self.cert_file:
            raise ValueError("key_file needs cert_file")
        return self


def _topic_name(name: str) -> str:
    if not re.fullmatch(r"(?!\.\.?$)[\w.-]{1,249}", name, re.ASCII):
        raise ValueError("not a Kafka topic's name")
    return name


def _addresses(text: str) -> str:
    for address in text.split(","):
        host, _, port = address.rpartition(":")
        if not (re.fullmatch(r"[\w.:\[\]-]+", host.strip()) and port.isdecimal() and 0 < int(port) < 65536):
            raise ValueError("expected HOST:PORT, or several joined by commas")
    return text


Topic = Annotated[str, AfterValidator(_topic_name)]
_TOPICS = "The topics to read; `send` writes to the first. No two agents may share a topic."
_MAX_AGE = "Commit this long after the first record was buffered."


class AgentSettings(Section):
    topics: list[Topic] = Field(min_length=1)
    max_bytes: ByteSize = Field(
        ByteSize(128 * 2**20),
        gt=0,
        le=2**31,
        description="Commit when a file reaches about this stored size, at most 2 GiB.",
    )
    max_records: int | None = Field(
        None, gt=0, description="Commit when a partition has buffered this many records."
    )
    max_age: float = Field(gt=0, allow_inf_nan=False)


class LogsSettings(AgentSettings):
    topics: list[Topic] = Field([LOGS.topic], min_length=1, description=_TOPICS)
    max_age: float = Field(60, gt=0, allow_inf_nan=False, description=_MAX_AGE)
    compression: Literal["none", "gzip", "zstd"] = Field(
        default="gzip", description="How log files are compressed: `none`, `gzip` or `zstd`."
    )
    folder: Annotated[str, AfterValidator(check_log_folder)] = Field(
        default=DEFAULT_LOG_FOLDER,
        description="The folders below `logs/`. `{year}`, `{month}` and `{day}` work too.",
    )
    shared_files: bool = Field(
        default=False,
        description="Write one file for all models. This needs compression, and makes every layout "
        "`envelope`.",
    )
    pair_timeout: float = Field(
        300,
        gt=0,
        le=7 * 86400,
        description="How long a captured request or response waits for the other, and how long retries "
        "are recognised.",
    )
    # For halves that are sent apart. The topic's own number of partitions can change between them.
    pair_partitions: int = Field(
        1,
        ge=1,
        description="How many of the topic's partitions collectors, intakes and Data Capture imports use."
        " Set it to the same number for all of them.",
    )


class TrainingSettings(AgentSettings):
    topics: list[Topic] = Field([TRAINING.topic], min_length=1, description=_TOPICS)
    max_age: float = Field(300, gt=0, allow_inf_nan=False, description=_MAX_AGE)


class LabelsSettings(AgentSettings):
    topics: list[Topic] = Field([LABELS.topic], min_length=1, description=_TOPICS)
    max_age: float = Field(60, gt=0, allow_inf_nan=False, description=_MAX_AGE)


class IntakeSettings(Section):
    topics: list[Topic] = Field(min_length=1, description="The topics that the server writes.")
    format: Literal["mlserver", "cloudevents"] = Field(
        description="The messages' format, `mlserver` or `cloudevents`."
    )


class NoticeSettings(Section):
    topic: Topic | None = Field(default=None, description="The Kafka topic for notices.")
    # A webhook's URL often holds its token.
    url: SecretStr | None = Field(
        default=None, description="A webhook to post notices to, instead of a topic."
    )

    @model_validator(mode="after")
    def _one_receiver(self) -> Self:
        if self.topic and self.url:
            raise ValueError("give a topic or a url, not both")
        if self.url and not re.match(r"https?://[^/\s]", self.url.get_secret_value()):
            raise ValueError("url must start with http:// or https://")
        return self


class Prices(Section):
    input: float = Field(ge=0, allow_inf_nan=False, description="The price of input tokens.")
    output: float = Field(0, ge=0, allow_inf_nan=False, description="The price of output tokens.")
    cached: float | None = Field(
        None, ge=0, allow_inf_nan=False, description="The price of tokens read from a cache, if not `input`."
    )
    cache_write: float | None = Field(
        None, ge=0, allow_inf_nan=False, description="The price of tokens written to a cache, if not `input`."
    )


class Settings(Section):
    broker: Annotated[str, AfterValidator(_addresses)] = Field(
        default="127.0.0.1:9092", description="Kafka's addresses, joined by commas."
    )
    store: str | None = Field(
        None, min_length=1, description="The folder or fsspec URL that the worker writes to."
    )
    group: Topic = Field(
        default="inferlog",
        description="The prefix of the consumer groups, as in `inferlog-logs`. Give each store its own.",
    )
    agent: list[AgentName] | None = Field(
        None,
        min_length=1,
        description="The parts of the worker to run: `logs`, `training`, `labels`, or a list. "
        "All run by default.",
    )
    memory: ByteSize = Field(
        ByteSize(256 * 2**20),
        ge=16 * 2**20,
        description="The worker's budget for fetched and buffered data, at least 16 MiB.",
    )
    shutdown_timeout: float = Field(
        25, gt=0, description="How long to wait for the last commits after SIGTERM."
    )
    max_reject_pct: float | None = Field(
        None,
        ge=0,
        lt=100,
        description="Stop the worker when it rejects a larger percentage of recent records.",
    )
    generations: dict[Topic, Annotated[int, Field(ge=1)]] = Field(
        default={},
        description="Lets workers go on after a topic [was recreated](guarantee.md), "
        "as in `{ inference-events = 2 }`.",
    )
    http_port: int | None = Field(None, gt=0, lt=65536, description="The port for metrics and health checks.")
    http_host: str = Field(default="127.0.0.1", description="The address for metrics and health checks.")
    log_format: Literal["plain", "json"] = Field(
        default="plain", description="The format of inferlog's own log, `plain` or `json`."
    )
    hmac_key: SecretStr | None = Field(
        default=None, description="The secret key for `hmac_fields` and erasures. Prefer `INFERLOG_HMAC_KEY`."
    )
    hmac_key_file: FilePath | None = Field(default=None, description="A file that holds the key.")
    kafka: KafkaSettings = Field(
        default=KafkaSettings(), description="See [operations](operations.md) for examples."
    )
    storage: StorageSettings = Field(
        default=StorageSettings(), description="These settings say how the store is reached."
    )
    notices: NoticeSettings = Field(
        default=NoticeSettings(), description="Workers can [announce each commit](monitoring.md)."
    )
    logs: LogsSettings = Field(
        default=LogsSettings(),
        description="This agent stores calls. It commits a partition's files at the first limit "
        "reached, or earlier when memory is short.",
    )
    training: TrainingSettings = Field(
        default=TrainingSettings(), description="This agent stores training examples."
    )
    labels: LabelsSettings = Field(default=LabelsSettings(), description="This agent stores labels.")

    intake: dict[Annotated[str, Field(pattern=r"^[A-Za-z0-9_.-]{1,100}$")], IntakeSettings] = Field(
        default={}, description="An intake [copies calls](capture.md) from a model server's own topics."
    )
    models: dict[str, ModelSettings] = Field(
        default={},
        description="NAME is a model or a pattern such as `fraud-*`. The most specific table that has a "
        "setting wins, but [redaction rules](redaction.md) add up.",
    )
    datasets: dict[str, DatasetSettings] = Field(
        default={},
        description="NAME is a [dataset](examples.md), or `*` for the defaults. Examples that don't fit "
        "are rejected.",
    )
    prices: dict[str, Prices] = Field(
        default={},
        description="US dollars per million [LLM tokens](llms.md), for queries. NAME is a model or a "
        "pattern.",
    )

    @field_validator("agent", mode="before")
    @classmethod
    def _as_list(cls, agents: Any) -> Any:
        agents = [agents] if isinstance(agents, str) else agents
        if isinstance(agents, list) and "both" in agents:
            raise ValueError(
                '"both" is no agent. Leave the setting out to run all agents, or name several: '
                'agent = ["logs", "training"], or --agent logs --agent training'
            )
        return agents

    @field_validator("datasets", mode="before")
    @classmethod
    def _over_defaults(cls, tables: Any) -> Any:
        if not isinstance(tables, dict) or not isinstance(defaults := tables.get("*"), dict):
            return tables
        return {name: defaults | own if isinstance(own, dict) else own for name, own in tables.items()}

    @model_validator(mode="after")
    def _topics_apart(self) -> Self:
        topics = [*(topic for name in STREAMS for topic in self.of(name).topics), self.notices.topic]
        topics += [topic for intake in self.intake.values() for topic in intake.topics]
        if twice := next((topic for topic in topics if topics.count(topic) > 1), None):
            raise ValueError(
                f"the topic {twice} can be named only once among {', '.join(STREAMS)}, intake and notices. "
                "Defaults count too: set `topics` for the stream that has it as its default."
                + (_OLD_LABELS_TOPIC if twice == LABELS.topic else "")
            )
        return self

    @model_validator(mode="after")
    def _fit_for_shared_files(self) -> Self:
        """Refuse what shared files can't hold, and make the envelope every model's layout."""
        if not self.logs.shared_files:
            return self
        if self.logs.compression == "none":
            raise ValueError(
                'logs.shared_files needs logs.compression = "gzip" or "zstd", which mark where each '
                "model's part of a file ends"
            )
        for name, table in self.models.items():
            if table.layout not in (None, "envelope"):
                raise ValueError(
                    "logs.shared_files needs the envelope layout, whose lines name their model, but "
                    f'[models."{name}"] has layout = "{table.layout}". Remove that, or turn shared files off.'
                )
        self.models = {"*": ModelSettings()} | self.models
        for name, table in self.models.items():
            if name == "*" or "layout" in table.model_fields_set:  # which may have set it to null
                self.models[name] = table.model_copy(update={"layout": "envelope"})
        return self

    def of(self, stream: str) -> AgentSettings:
        own: AgentSettings = getattr(self, stream)
        return own

    @property
    def agents(self) -> dict[str, AgentSettings]:
        """The settings of each agent that a worker runs, by its name."""
        return {name: self.of(name) for name in STREAMS if name in (self.agent or STREAMS)}

    def group_of(self, stream: str) -> str:
        return f"{self.group}-{stream}"

    def source(self, topic: str, partition: int) -> Source:
        return Source(topic, partition, self.generations.get(topic, 1))

    def read_hmac_key(self, if_given: bool = False) -> bytes:
        """Return the HMAC key, or b"" if no model needs it. With `if_given`, return any key that is set."""
        wanted = if_given and (self.hmac_key or self.hmac_key_file)
        if not (wanted or any(model.hmac_fields for model in self.models.values())):
            return b""
        key = self.hmac_key.get_secret_value() if self.hmac_key else ""
        if not key and self.hmac_key_file:
            key = _read_text(self.hmac_key_file).strip()
        if not key:
            raise SetupError("hmac_fields needs a key: set INFERLOG_HMAC_KEY or hmac_key_file")
        return key.encode()


class _Environment(BaseSettings, Settings):
    model_config = SettingsConfigDict(env_prefix=_PREFIX, env_nested_delimiter="__", case_sensitive=True)


def load_settings(config: Path | None = None, **flags: Any) -> Settings:
    """Return the settings from the flags, the variables and the file. A wrong one raises SetupError."""
    try:
        values = tomllib.loads(_read_text(config)) if config else {}
        environment = EnvSettingsSource(_Environment)
        environment.env_vars = _read_variables(Settings.model_fields, values)
        values = _merge(values, environment())
        return Settings.model_validate(
            values | {key: flag for key, flag in flags.items() if flag is not None}
        )
    except tomllib.TOMLDecodeError as error:
        raise SetupError(f"{config} is not TOML: {error}") from None
    except SettingsError as error:
        raise SetupError(
            f"wrong INFERLOG_* variable (a list or a table is written as JSON): {error}"
        ) from None
    except ValidationError as error:
        # Without the values: one of them could be a password.
        problems = [
            (f"{'.'.join(map(str, problem['loc']))}: " if problem["loc"] else "")
            + ("no such setting" if problem["type"] == "extra_forbidden" else problem["msg"])
            for problem in error.errors()
        ]
        raise SetupError("wrong setting: " + "; ".join(problems).replace("Value error, ", "")) from None


def _merge(base: Any, over: Any) -> Any:
    if isinstance(base, dict) and isinstance(over, dict):
        return base | {key: _merge(base.get(key), value) for key, value in over.items()}
    return over


def _read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise SetupError(f"can't read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise SetupError(f"{path} is not UTF-8; save it in that encoding") from None


def _read_variables(settings: Collection[str], in_file: Mapping[str, Any]) -> dict[str, str]:
    """Return the variables that set one of the top-level `settings`, under their normalised names."""
    found: dict[str, str] = {}
    for variable, value in os.environ.items():
        if not variable.lower().startswith(_PREFIX):
            continue
        setting = variable[len(_PREFIX) :].lower().partition("__")[0]
        if setting not in settings:
            _report_unknown(variable, setting)
        elif value and found.setdefault(_normalised(variable, in_file), value) != value:
            raise SetupError(f"{variable} contradicts a variable whose name differs only in case")
        elif not value and setting == "models":
            log.warning("%s is empty, so it sets nothing.", variable)
    return found


def _normalised(variable: str, in_file: Mapping[str, Any]) -> str:
    """Return the name in lower case, except for a model's or dataset's name such as FraudV2.

    Variables are usually written in capitals, so CTR means `ctr`, unless the file has a table `CTR`.
    """
    if match := _TABLE_NAME.match(variable):
        tables, name = in_file.get(match[1].lower()), match[2]
        if not name.isupper() or (isinstance(tables, dict) and name in tables):
            return variable[: match.start(2)].lower() + name + variable[match.end(2) :].lower()
    return variable.lower()


def _report_unknown(variable: str, setting: str) -> None:
    if setting == "config" or (_SERVICE_LINK.fullmatch(variable) and not setting.startswith("http")):
        return
    if setting.startswith("model"):  # it may hold a redaction rule, so a warning is not enough
        raise SetupError(
            f"{variable} sets nothing: a model's setting has two underscores on either side of "
            "its name, as in INFERLOG_MODELS__ctr__DROP_FIELDS"
        )
    log.warning("%s is no setting, and is ignored.", variable)
