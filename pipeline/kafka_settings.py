"""What can be set about the way to Kafka."""

from typing import Literal, Self

from pydantic import BaseModel, ConfigDict, Field, FilePath, SecretStr, model_validator


class OAuthSettings(BaseModel):
    model_config = ConfigDict(extra="forbid")

    token_url: str | None = Field(None, repr=False)
    client_id: str | None = None
    client_secret: SecretStr | None = None
    scope: str | None = None
    audience: str | None = None
    extensions: dict[str, str] = {}
    ca_file: FilePath | None = None
    msk_region: str | None = None
    token_file: FilePath | None = None

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        if sum(map(bool, (self.token_url, self.msk_region, self.token_file))) != 1:
            raise ValueError("give one of token_url, msk_region and token_file")
        idle = [name for name, value in self if value and name not in ("msk_region", "token_file")]
        if idle and not self.token_url:
            raise ValueError(f"{', '.join(idle)} can be set only with token_url")
        return self


class KafkaSettings(BaseModel):
    model_config = ConfigDict(extra="forbid")

    tls: bool = False
    ca_file: FilePath | None = None
    cert_file: FilePath | None = None
    key_file: FilePath | None = None
    key_password: SecretStr | None = None
    sasl_mechanism: Literal["PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512", "OAUTHBEARER"] | None = None
    username: str | None = None
    password: SecretStr | None = None
    oauth: OAuthSettings | None = None
    session_timeout: float = Field(15, ge=1, le=30)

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
