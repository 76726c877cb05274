"""A real broker with a listener for each way to connect, and the authorizer on."""

import asyncio
import hashlib
import os
import uuid
from contextlib import ExitStack, contextmanager
from unittest import mock

import trustme
from aiokafka.client import AIOKafkaClient
from aiokafka.protocol import admin, api, metadata, types
from cryptography.hazmat.primitives import serialization

from inferlog.pipeline.local.broker import Broker, free_port
from tests.e2e.harness import wait_until
from tests.e2e.token_server import AUDIENCE, ISSUER, SECRET, TokenServer

PASSWORD = "planted-kafka-password"
SUPERUSER = "admin"
# These have no rights until a test grants some. Tests that grant use topics and groups of their own.
USERS = (SUPERUSER, "worker", "sender", "auditor", "nobody")
_LISTENERS = {
    "TLS": "SSL",
    "MTLS": "SSL",
    "SASLTLS": "SASL_SSL",
    "SASLCLEAR": "SASL_PLAINTEXT",
    "OAUTH": "SASL_SSL",
}
_SCRAM = {"SCRAM-SHA-256": (1, "sha256"), "SCRAM-SHA-512": (2, "sha512")}
_RESOURCES = {"topic": 2, "group": 3}
_OPERATIONS = {"Read": 3, "Write": 4, "Describe": 8}
_LITERAL = _ALLOW = 3
_ITERATIONS = 4096
# By name: the listener, and the SASL mechanism.
WAYS = {
    "tls": ("TLS", None),
    "mutual-tls": ("MTLS", None),
    "plain": ("SASLTLS", "PLAIN"),
    "scram-256": ("SASLTLS", "SCRAM-SHA-256"),
    "scram-512": ("SASLTLS", "SCRAM-SHA-512"),
    "scram-without-tls": ("SASLCLEAR", "SCRAM-SHA-512"),
    "oauth": ("OAUTH", "OAUTHBEARER"),
}


class SecureBroker:
    """`address` is a plaintext listener with every right, for a test's own set-up."""

    def __init__(self, folder):
        self._folder = folder
        authority = trustme.CA()
        self.ca_file, self.wrong_ca_file = folder / "ca.pem", folder / "wrong-ca.pem"
        self.cert_file, self.key_file = folder / "client.pem", folder / "client.key"
        authority.cert_pem.write_to_path(self.ca_file)
        trustme.CA().cert_pem.write_to_path(self.wrong_ca_file)
        client = authority.issue_cert("client.example", common_name=SUPERUSER)
        client.cert_chain_pems[0].write_to_path(self.cert_file)
        client.private_key_pem.write_to_path(self.key_file)
        _write_keystore(authority.issue_cert("127.0.0.1"), folder / "server.pem")
        self.tokens, self._keys = TokenServer(authority), folder / "jwks.json"
        self._keys.write_text(self.tokens.public_keys())
        self.addresses = {name: f"127.0.0.1:{free_port()}" for name in _LISTENERS}
        port = free_port()
        self.address = f"127.0.0.1:{port}"
        self._broker = Broker(folder / "data", port, properties=self._properties())

    @contextmanager
    def running(self):
        allowed = {
            "JAVA_TOOL_OPTIONS": f"-Dorg.apache.kafka.sasl.oauthbearer.allowed.urls={self._keys.as_uri()}"
        }
        with self.tokens, ExitStack() as stack:
            with mock.patch.dict(os.environ, allowed):
                stack.enter_context(self._broker)
            for mechanism in _SCRAM:  # one request can't name a user twice
                reply = self._ask(_SetScramRequest(mechanism))
                assert not any(result[1] for result in reply.results), reply
            self._settle()
            yield self

    def settings(self, way, user=SUPERUSER):
        """The address for one of WAYS, and the [kafka] settings that go with it."""
        listener, mechanism = WAYS[way]
        kafka = {} if listener == "SASLCLEAR" else {"ca_file": str(self.ca_file)}
        if listener == "MTLS":
            kafka |= {"cert_file": str(self.cert_file), "key_file": str(self.key_file)}
        if mechanism == "OAUTHBEARER":
            login = {"token_url": self.tokens.url, "client_id": user, "client_secret": SECRET}
            kafka["oauth"] = login | {"ca_file": str(self.ca_file)}
        elif mechanism:
            kafka |= {"sasl_mechanism": mechanism, "username": user, "password": PASSWORD}
        return self.addresses[listener], kafka

    def allow(self, user, rights):
        """Each right is an operation, "topic" or "group", and a name."""
        for operation, kind, name in rights:
            request = admin.CreateAclsRequest(
                _RESOURCES[kind], name, _LITERAL, f"User:{user}", "*", _OPERATIONS[operation], _ALLOW
            )
            assert self._ask(request).creation_responses[0][0] == 0
        self._settle()

    def _settle(self):
        """The broker applies the controller's changes in order, so a later topic shows that it has them."""
        name = f"settled-{uuid.uuid4().hex}"
        self._ask(admin.CreateTopicsRequest([(name, 1, 1, [], [])], 30_000, False))
        wait_until(lambda: name in [topic[1] for topic in self._ask(metadata.MetadataRequest(None)).topics])

    def _ask(self, request):
        async def ask():
            client = AIOKafkaClient(bootstrap_servers=self.address)
            try:
                await client.bootstrap()
                return await client.send(client.get_random_node(), request)
            finally:
                await client.close()

        return asyncio.run(ask())

    def _properties(self):
        listeners = [f"PLAINTEXT://{self.address}", "CONTROLLER://{controller}"]
        listeners += [f"{name}://{address}" for name, address in self.addresses.items()]
        protocols = {"PLAINTEXT": "PLAINTEXT", "CONTROLLER": "PLAINTEXT", **_LISTENERS}
        logins = " ".join(f'user_{user}="{PASSWORD}"' for user in USERS)
        scram = "org.apache.kafka.common.security.scram.ScramLoginModule required;"
        oauth, bearer = "listener.name.oauth.oauthbearer", "org.apache.kafka.common.security.oauthbearer"
        return {
            "listeners": ",".join(listeners),
            "listener.security.protocol.map": ",".join(map(":".join, protocols.items())),
            "inter.broker.listener.name": "PLAINTEXT",
            "ssl.keystore.type": "PEM",
            "ssl.keystore.location": self._folder / "server.pem",
            "ssl.truststore.type": "PEM",
            "ssl.truststore.location": self.ca_file,
            "ssl.principal.mapping.rules": "RULE:^.*CN=([^,]+).*$/$1/,DEFAULT",
            "listener.name.mtls.ssl.client.auth": "required",
            "listener.name.sasltls.sasl.enabled.mechanisms": "PLAIN,SCRAM-SHA-256,SCRAM-SHA-512",
            "listener.name.sasltls.plain.sasl.jaas.config": (
                f"org.apache.kafka.common.security.plain.PlainLoginModule required {logins};"
            ),
            "listener.name.sasltls.scram-sha-256.sasl.jaas.config": scram,
            "listener.name.sasltls.scram-sha-512.sasl.jaas.config": scram,
            "listener.name.saslclear.sasl.enabled.mechanisms": "SCRAM-SHA-512",
            "listener.name.saslclear.scram-sha-512.sasl.jaas.config": scram,
            "listener.name.oauth.sasl.enabled.mechanisms": "OAUTHBEARER",
            f"{oauth}.sasl.jaas.config": f"{bearer}.OAuthBearerLoginModule required;",
            f"{oauth}.sasl.server.callback.handler.class": f"{bearer}.OAuthBearerValidatorCallbackHandler",
            f"{oauth}.connections.max.reauth.ms": 3_600_000,  # so that a session ends with its token
            "sasl.oauthbearer.jwks.endpoint.url": self._keys.as_uri(),
            "sasl.oauthbearer.expected.audience": AUDIENCE,
            "sasl.oauthbearer.expected.issuer": ISSUER,
            "sasl.oauthbearer.clock.skew.seconds": 0,
            "authorizer.class.name": "org.apache.kafka.metadata.authorizer.StandardAuthorizer",
            "super.users": f"User:ANONYMOUS;User:{SUPERUSER}",
        }


def _write_keystore(certificate, path):
    """Java reads a key only as PKCS #8."""
    key = serialization.load_pem_private_key(certificate.private_key_pem.bytes(), None)
    pem = key.private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    path.write_bytes(pem + certificate.cert_chain_pems[0].bytes())


# AlterUserScramCredentials, which aiokafka lacks.
_TEXT, _TAGS = types.CompactString("utf-8"), ("tags", types.TaggedFields)
_USER = (("name", _TEXT), ("mechanism", types.Int8))


class _SetScramResponseV0(api.Response):
    API_KEY, API_VERSION = 51, 0
    SCHEMA = types.Schema(
        ("throttle_ms", types.Int32),
        ("results", types.CompactArray(("user", _TEXT), ("error", types.Int16), ("text", _TEXT), _TAGS)),
        _TAGS,
    )


class _SetScramRequestV0(api.RequestStruct):
    API_KEY, API_VERSION, RESPONSE_TYPE, FLEXIBLE_VERSION = 51, 0, _SetScramResponseV0, True
    _SECRET = (("iterations", types.Int32), ("salt", types.CompactBytes), ("salted", types.CompactBytes))
    SCHEMA = types.Schema(
        ("deletions", types.CompactArray(*_USER, _TAGS)),
        ("upsertions", types.CompactArray(*_USER, *_SECRET, _TAGS)),
        _TAGS,
    )


class _SetScramRequest(api.Request[_SetScramRequestV0]):
    API_KEY = 51

    def __init__(self, mechanism):
        self._number, self._digest = _SCRAM[mechanism]

    def build(self, version):
        salt = os.urandom(16)
        salted = hashlib.pbkdf2_hmac(self._digest, PASSWORD.encode(), salt, _ITERATIONS)
        return version([], [(user, self._number, _ITERATIONS, salt, salted, {}) for user in USERS], {})
