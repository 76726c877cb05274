"""Tokens for SASL OAUTHBEARER, for the client and for inferlog's worker and commands alike."""

import asyncio
import json
import logging
import math
import re
import ssl
import time
import urllib.error
import urllib.request
from base64 import b64encode
from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass, field
from importlib.util import find_spec
from typing import Any
from urllib.parse import quote_plus, urlencode

from aiokafka.abc import AbstractTokenProvider
from aiokafka.errors import KafkaConnectionError

_log = logging.getLogger(__name__)
_TIMEOUT_SECONDS = 10
_MAX_ANSWER_BYTES = 2**20
_UNSTATED_LIFETIME = 60
_RENEW_AT = 0.8  # of a token's lifetime
_PAUSE_SECONDS = 2  # aiokafka reconnects ten times a second, too often for an identity provider
_REPLACE_REFUSED_SECONDS = 30  # a new token may be refused too, and some providers bill each one


class NoToken(KafkaConnectionError):  # type: ignore[misc]
    """A connection error, so that aiokafka tries again. Its text holds no secret."""


class RefusedToken(KafkaConnectionError):  # type: ignore[misc]
    """Also a connection error: the token may only have expired on its way, and the next one work."""


@dataclass(frozen=True)
class OidcLogin:
    """OAuth's client credentials grant, as Entra ID, Keycloak, Okta and Auth0 offer it."""

    token_url: str = field(repr=False)
    client_id: str
    client_secret: str = field(repr=False)
    _: KW_ONLY
    scope: str | None = None
    audience: str | None = None
    extensions: Mapping[str, str] = field(default_factory=dict)
    tls: ssl.SSLContext | None = None

    def __post_init__(self) -> None:
        if not re.fullmatch(r"https?://[^/@\s]+(/\S*)?", self.token_url):
            raise ValueError("token_url is an http:// or https:// URL with no password in it")
        if not all(isinstance(text, str) and text for text in (self.client_id, self.client_secret)):
            raise ValueError("token_url needs a client_id and a client_secret")
        for name, value in self.extensions.items():
            if not re.fullmatch(r"(?!auth=)[A-Za-z]+=[ -~]*", f"{name}={value}"):
                raise ValueError("an extension's name is letters, and its value printable ASCII")

    def _fetch(self) -> tuple[str, float]:
        form = {"grant_type": "client_credentials", "scope": self.scope, "audience": self.audience}
        login = b64encode(f"{quote_plus(self.client_id)}:{quote_plus(self.client_secret)}".encode())
        request = urllib.request.Request(
            self.token_url, urlencode({name: value for name, value in form.items() if value}).encode()
        )
        request.add_unredirected_header("Authorization", f"Basic {login.decode()}")
        try:
            with urllib.request.urlopen(request, timeout=_TIMEOUT_SECONDS, context=self.tls) as response:
                answer = _answer(response)
        except urllib.error.HTTPError as error:
            # Only the code: some servers quote the secret in their description.
            code = re.fullmatch(r"[a-z_]{1,40}", str(_answer(error).get("error") or ""))
            raise NoToken(
                f"the token server answered {error.code}{f' ({code[0]})' if code else ''}"
                + ("; check the token's URL, client id, secret and scope" if error.code < 500 else "")
            ) from None
        except OSError as error:
            raise NoToken(f"can't reach the token server: {getattr(error, 'reason', error)}") from None
        if "access_token" not in answer:
            raise NoToken("the token server's answer has no access_token; check the token's URL")
        return answer["access_token"], float(answer.get("expires_in") or _UNSTATED_LIFETIME)


def _answer(response: Any) -> dict[str, Any]:
    try:
        answer = json.loads(response.read(_MAX_ANSWER_BYTES))
    except ValueError:
        return {}
    return answer if isinstance(answer, dict) else {}


@dataclass(frozen=True)
class MskLogin:
    """IAM on Amazon MSK. AWS's signer takes the credentials from their usual sources."""

    region: str

    def __post_init__(self) -> None:
        if not re.fullmatch(r"[a-z]+(-[a-z]+)+-[0-9]+", self.region):
            raise ValueError("an MSK region is a name such as eu-west-1")
        if not find_spec("aws_msk_iam_sasl_signer"):
            raise ValueError(
                "MSK's IAM login needs the extra `msk`: install inferlog[msk] or inferlog-client[msk]"
            )

    def _fetch(self) -> tuple[str, float]:
        from aws_msk_iam_sasl_signer import MSKAuthTokenProvider

        try:
            token, _ = MSKAuthTokenProvider.generate_auth_token(self.region)
        except AttributeError:  # the signer's way to say it
            raise NoToken("found no AWS credentials to sign MSK's token with") from None
        # It states 15 minutes, but ends with the credentials that signed it, and those may be nearly spent.
        return token, _UNSTATED_LIFETIME


Login = OidcLogin | MskLogin | Callable[[], str]


class Tokens(AbstractTokenProvider):  # type: ignore[misc]
    """Gives each new connection a token. It has no lock for a fork to copy: at worst two threads fetch."""

    def __init__(self, login: Login, clock: Callable[[], float] = time.time) -> None:
        self._login, self._clock = login, clock
        self._token, self._problem = "", ""
        self._asked_at = self._renew_at = self._expires_at = -math.inf

    async def token(self) -> str:
        if self._clock() >= self._renew_at:
            await asyncio.get_running_loop().run_in_executor(None, self._renew)
        if self._problem and self._clock() >= self._expires_at:
            raise NoToken(self._problem)
        return self._token

    def extensions(self) -> Mapping[str, str]:
        return self._login.extensions if isinstance(self._login, OidcLogin) else {}

    def note_refusal(self) -> None:
        """Renew early. The token may have been revoked, or have expired by the broker's clock."""
        self._renew_at = min(self._renew_at, self._asked_at + _REPLACE_REFUSED_SECONDS)

    def _renew(self) -> None:
        """Fetch a new token. If that fails, the last one serves until it expires."""
        login, start = self._login, self._clock()
        self._asked_at = start
        try:
            token, lifetime = (login(), 0) if callable(login) else login._fetch()
            if not (isinstance(token, str) and re.fullmatch(r"[!-~]+", token)):
                raise NoToken("the token is not one word of ASCII")
        except Exception as error:
            # Another's text could hold a secret.
            known = isinstance(error, NoToken)
            problem = error.args[0] if known else f"{type(error).__name__} while getting a token"
            if self._token and not self._problem:  # the first token's failure is reported by whoever connects
                _log.warning("can't renew the token for Kafka, and will keep trying: %s", problem)
            self._problem, self._renew_at = problem, self._clock() + _PAUSE_SECONDS
        else:
            self._token, self._problem = token, ""
            self._renew_at, self._expires_at = start + lifetime * _RENEW_AT, start + lifetime
