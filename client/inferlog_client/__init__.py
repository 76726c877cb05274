"""Logs inferences and training examples to Kafka without slowing the model server."""

from .client import Call, Client
from .middleware import Middleware
from .outbox import Stats
from .sampling import Sample
from .tokens import MskLogin, OidcLogin

__all__ = ["Call", "Client", "Middleware", "MskLogin", "OidcLogin", "Sample", "Stats"]
