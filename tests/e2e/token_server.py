"""An identity provider on loopback: the client credentials grant, with tokens that Kafka checks itself."""

import json
import ssl
import threading
import time
from base64 import b64decode
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, unquote_plus

import jwt
from cryptography.hazmat.primitives.asymmetric import rsa

SECRET = "planted secret:+/%é"
AUDIENCE, ISSUER = "kafka", "test-issuer"


class TokenServer(ThreadingHTTPServer):
    def __init__(self, authority):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"https://127.0.0.1:{self.server_port}/token"
        self.lifetime, self.down, self.requests = 600, False, []
        self._key = rsa.generate_private_key(65537, 2048)
        tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        authority.issue_cert("127.0.0.1").configure_cert(tls)
        self.socket = tls.wrap_socket(self.socket, server_side=True)
        threading.Thread(target=self.serve_forever, args=[0.05], daemon=True).start()

    def public_keys(self):
        key = jwt.algorithms.RSAAlgorithm.to_jwk(self._key.public_key(), as_dict=True)
        return json.dumps({"keys": [key | {"kid": "one", "alg": "RS256"}]})

    def issue(self, user, audience=AUDIENCE):
        now = int(time.time())
        claims = {"sub": user, "aud": audience, "iss": ISSUER, "iat": now, "exp": now + self.lifetime}
        return jwt.encode(claims, self._key, "RS256", {"kid": "one"})

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        form = dict(parse_qsl(self.rfile.read(int(self.headers["Content-Length"])).decode()))
        user, secret = map(unquote_plus, b64decode(self.headers["Authorization"][6:]).decode().split(":"))
        self.server.requests.append(form)
        if self.server.down:
            status, answer = 503, "<html>"
        elif self.path != "/token":
            status, answer = 200, "a page to sign in"
        elif secret != SECRET or form["grant_type"] != "client_credentials":
            status, answer = 401, {"error": "invalid_client", "error_description": f"{secret} is wrong"}
        else:
            token = self.server.issue(user, form.get("audience", AUDIENCE))
            status, answer = 200, {"access_token": token, "expires_in": str(self.server.lifetime)}
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(answer).encode())

    def log_message(self, *_):
        pass
