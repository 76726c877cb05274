"""OAUTHBEARER on a real broker, which checks each token's signature, issuer, audience and expiry."""

import asyncio
import itertools
import logging
import ssl
from base64 import urlsafe_b64decode
from urllib.parse import parse_qs, urlsplit

import pytest
from aiokafka import AIOKafkaConsumer

from inferlog.pipeline.errors import SetupError
from inferlog.pipeline.kafka.connection import client_options
from inferlog.pipeline.kafka.offsets import read_offset_ranges
from inferlog.pipeline.local.broker import free_port
from inferlog.pipeline.settings import Settings, load_settings
from inferlog_client import Client, MskLogin, OidcLogin
from inferlog_client.connection import dial, login_options
from inferlog_client.tokens import NoToken, RefusedToken, Tokens
from tests.e2e.harness import Rig, wait_until
from tests.e2e.token_server import SECRET


@pytest.fixture
def rig(secure_broker, tmp_path):
    with Rig(secure_broker.address, tmp_path, partitions=1) as ready:
        yield ready


@pytest.fixture
def server(secure_broker):
    yield secure_broker.tokens
    secure_broker.tokens.lifetime, secure_broker.tokens.down = 600, False


def settings_with(secure_broker, **changes):
    address, kafka = secure_broker.settings("oauth")
    return Settings(broker=address, kafka=kafka | {"oauth": kafka["oauth"] | changes})


def trust(secure_broker):
    return ssl.create_default_context(cafile=secure_broker.ca_file)


def login(secure_broker, secret=SECRET, **options):
    return OidcLogin(secure_broker.tokens.url, "admin", secret, tls=trust(secure_broker), **options)


def options_with(secure_broker, tokens):
    return login_options(trust(secure_broker), "OAUTHBEARER", None, None, tokens)


def client_of(rig, secure_broker, oauth):
    address = secure_broker.addresses["OAUTH"]
    return Client(address, events_topic=rig.events, tls=trust(secure_broker), oauth=oauth)


@pytest.mark.slow
def test_a_client_and_a_worker_outlive_their_tokens_and_an_outage_of_the_token_server(
    rig, secure_broker, server
):
    server.lifetime = 3  # after which the broker closes a connection at its next request
    rig.settings["broker"], rig.settings["kafka"] = secure_broker.settings("oauth")
    rig.settings["kafka"]["oauth"]["scope"] = "worker"
    rig.settings["logs"]["max_age"] = 0.2
    worker, numbers = rig.worker("--agent", "logs").wait_ready(), itertools.count()

    def log_until_more_requests(count):
        first = len(server.requests)

        def asked():
            client.log_inference("m", {"n": next(numbers)}, {})
            scopes = [form["scope"] for form in server.requests[first:]]
            return min(scopes.count("worker"), scopes.count("client")) >= count

        wait_until(asked)

    with client_of(rig, secure_broker, login(secure_broker, scope="client")) as client:
        log_until_more_requests(2)
        server.down = True
        log_until_more_requests(2)
        server.down, server.lifetime = False, 600
        assert client.flush(60)
    sent = next(numbers)
    wait_until(lambda: len(rig.lines()) >= sent)
    assert rig.numbers() == list(range(sent))
    assert "can't renew the token" in worker.log and "planted" not in worker.log and worker.stop() == 0


def every_other_token_expired(server):
    """Return a login whose second, fourth and later even tokens have expired when the broker sees them."""
    valid, server.lifetime = server.issue("admin"), -1
    return itertools.cycle([valid, server.issue("admin")]).__next__


def test_a_group_member_logs_in_again_after_a_refused_token(rig, secure_broker, server):
    options = options_with(secure_broker, Tokens(every_other_token_expired(server)))
    options |= {"bootstrap_servers": secure_broker.addresses["OAUTH"]}

    async def join():
        async with (
            asyncio.timeout(60),
            AIOKafkaConsumer(rig.events, group_id=rig.events, **options) as member,
        ):
            return member.assignment()

    assert asyncio.run(join()) == {(rig.events, 0)}


def test_the_client_logs_in_again_after_a_refused_token(rig, secure_broker, server):
    with client_of(rig, secure_broker, every_other_token_expired(server)) as client:
        client.log_inference("m", {}, {})
        assert client.flush(20)
    assert client.stats().sent == 1


def test_a_refused_token_is_replaced_early_but_not_at_every_login(secure_broker, server):
    now, before = 0, len(server.requests)
    tokens = Tokens(login(secure_broker, audience="another"), lambda: now)
    host, port = secure_broker.addresses["OAUTH"].split(":")
    for now, requests in (0, 1), (29, 1), (30, 2), (31, 2):
        with pytest.raises(RefusedToken):
            asyncio.run(dial(host, int(port), options_with(secure_broker, tokens)))
        assert len(server.requests) - before == requests, now


@pytest.mark.parametrize(
    ("changes", "advice"),
    [
        ({"client_secret": "planted-wrong"}, r"answered 401 \(invalid_client\); check"),
        ({"audience": "another"}, "refused the token"),
        ({"ca_file": None}, "can't reach the token server.*CERTIFICATE_VERIFY_FAILED"),
        ({"token_url": "{url}/page?key=planted"}, "no access_token"),
        ({"token_url": "http://127.0.0.1:{closed}/token"}, "can't reach the token server"),
        ({"token_url": "https://me:planted@127.0.0.1:{closed}/token"}, "no password in it"),
        ({"client_secret": None}, "needs a client_id and a client_secret"),
        ({"extensions": {"a": "b\x01auth=planted"}}, "an extension's name"),
    ],
)
def test_a_wrong_login_is_named_without_a_secret(secure_broker, server, changes, advice):
    if "token_url" in changes:
        changes = {"token_url": changes["token_url"].format(url=server.url, closed=free_port())}
    with pytest.raises(SetupError, match=advice) as caught:
        read_offset_ranges(settings_with(secure_broker, **changes), [])
    assert "planted" not in str(caught.value)


def test_commands_share_a_token_that_the_broker_takes_with_extensions(rig, secure_broker, server):
    before = len(server.requests)
    for _ in range(2):
        settings = settings_with(secure_broker, scope="a b", extensions={"logicalCluster": "lkc-1"})
        assert len(read_offset_ranges(settings, [rig.events])) == 1
    assert server.requests[before:] == [{"grant_type": "client_credentials", "scope": "a b"}]


def test_a_token_file_is_read_at_each_connection(rig, secure_broker, server, tmp_path):
    address, kafka = secure_broker.settings("oauth")
    (path := tmp_path / "token").write_text(server.issue("admin", "another"))
    settings = Settings(broker=address, kafka=kafka | {"oauth": {"token_file": path}})
    with pytest.raises(SetupError, match="refused the token"):
        read_offset_ranges(settings, [rig.events])
    path.write_text(server.issue("admin") + "\r\n", "utf-8-sig")
    assert len(read_offset_ranges(settings, [rig.events])) == 1


def test_the_client_takes_a_function_and_warns_of_each_failure(rig, secure_broker, server, caplog):
    def broken():
        raise RuntimeError("planted")

    with client_of(rig, secure_broker, lambda: server.issue("admin")) as client:
        client.log_inference("m", {}, {})
    assert client.stats().sent == 1
    caplog.set_level(logging.DEBUG)
    for oauth, cause in [
        (login(secure_broker, "planted-wrong"), "invalid_client"),
        (login(secure_broker, audience="another"), "refused the token"),
        (broken, "RuntimeError while getting a token"),
    ]:
        client = client_of(rig, secure_broker, oauth)
        client.log_inference("m", {}, {})
        wait_until(lambda cause=cause: cause in caplog.text, seconds=20)
        assert not client.close(0)
    assert "planted" not in caplog.text


def test_a_token_is_renewed_early_and_serves_until_it_expires(secure_broker, server):
    now, before = 0, len(server.requests)
    tokens = Tokens(login(secure_broker), lambda: now)
    first, server.down = asyncio.run(tokens.token()), True
    for now, requests in (479, 1), (481, 2), (482, 2), (599, 3):
        assert (asyncio.run(tokens.token()), len(server.requests) - before) == (first, requests), now
    now = 600
    with pytest.raises(NoToken, match="answered 503"):
        asyncio.run(tokens.token())


def test_msk_gets_a_request_signed_with_the_aws_credentials_over_tls(monkeypatch, tmp_path):
    options = client_options(Settings(kafka={"oauth": {"msk_region": "eu-west-1"}}))
    assert (options["security_protocol"], options["sasl_mechanism"]) == ("SASL_SSL", "OAUTHBEARER")
    url = urlsplit(
        urlsafe_b64decode(asyncio.run(options["sasl_oauth_token_provider"].token()) + "==").decode()
    )
    query = parse_qs(url.query)
    assert query["Action"] == ["kafka-cluster:Connect"]
    assert query["X-Amz-Credential"][0].split("/")[::2] == ["inferlog", "eu-west-1", "aws4_request"]
    monkeypatch.setattr("botocore.session.Session.get_credentials", lambda _: None)
    with pytest.raises(NoToken, match="no AWS credentials"):
        asyncio.run(Tokens(MskLogin("eu-west-1")).token())


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('sasl_mechanism = "OAUTHBEARER"', "go together"),
        ('password = "planted"\noauth.msk_region = "eu-west-1"', "no username or password"),
        ('oauth.scope = "a"', "give one of"),
        ('oauth = {msk_region = "eu-west-1", client_secret = "planted"}', "client_secret can be set only"),
    ],
)
def test_settings_that_would_do_nothing_are_refused(tmp_path, text, cause):
    (config := tmp_path / "inferlog.toml").write_text(f"[kafka]\n{text}")
    with pytest.raises(SetupError, match=cause) as caught:
        load_settings(config)
    assert "planted" not in str(caught.value)
