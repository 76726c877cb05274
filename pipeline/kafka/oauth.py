"""From [kafka.oauth] to the client's source of tokens."""

import ssl

from inferlog.client.tokens import Login, MskLogin, OidcLogin, Tokens
from inferlog.pipeline.errors import SetupError
from inferlog.pipeline.kafka_settings import OAuthSettings

# All of a process's connections share a token: identity providers limit, and some bill, each one.
_known: list[tuple[OAuthSettings, Tokens]] = []


def tokens_for(oauth: OAuthSettings) -> Tokens:
    for settings, tokens in _known:
        if settings == oauth:
            return tokens
    try:
        tokens = Tokens(_login(oauth))
    except (ValueError, OSError) as error:
        raise SetupError(f"wrong setting: kafka.oauth: {error}") from None
    _known.append((oauth, tokens))
    return tokens


def _login(oauth: OAuthSettings) -> Login:
    if path := oauth.token_file:
        return lambda: path.read_text("utf-8-sig").strip()
    if oauth.msk_region:
        return MskLogin(oauth.msk_region)
    return OidcLogin(
        oauth.token_url or "",
        oauth.client_id or "",
        oauth.client_secret.get_secret_value() if oauth.client_secret else "",
        scope=oauth.scope,
        audience=oauth.audience,
        extensions=oauth.extensions,
        tls=ssl.create_default_context(cafile=oauth.ca_file) if oauth.ca_file else None,
    )
