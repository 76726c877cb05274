"""Describes an Open Inference call over gRPC to the recorder, which thinks in HTTP's terms."""

from base64 import b64encode
from collections.abc import Sequence

import orjson
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from google.protobuf.message import DecodeError, Message

from inferlog.client.recording import Recorder, Recording

Metadata = Sequence[tuple[str, str | bytes]]
MODEL_INFER = "/inference.GRPCInferenceService/ModelInfer"
_PROTOBUF = {b"content-type": b"application/grpc"}
# By the name of a gRPC code, as google.rpc.Code maps them.
HTTP_STATUS = {
    "OK": 200,
    "CANCELLED": 499,
    "UNKNOWN": 500,
    "INVALID_ARGUMENT": 400,
    "DEADLINE_EXCEEDED": 504,
    "NOT_FOUND": 404,
    "ALREADY_EXISTS": 409,
    "PERMISSION_DENIED": 403,
    "RESOURCE_EXHAUSTED": 429,
    "FAILED_PRECONDITION": 400,
    "ABORTED": 409,
    "OUT_OF_RANGE": 400,
    "UNIMPLEMENTED": 501,
    "INTERNAL": 500,
    "UNAVAILABLE": 503,
    "DATA_LOSS": 500,
    "UNAUTHENTICATED": 401,
}
_NAMES = ("model_name", "model_version", "id")  # the first three fields of ModelInferRequest


def _names_message() -> type[Message]:
    """Return a message class with those fields alone, so that parsing a request builds no tensors."""
    file = descriptor_pb2.FileDescriptorProto(name="names.proto", syntax="proto3")
    fields = file.message_type.add(name="Names").field
    for number, name in enumerate(_NAMES, 1):
        fields.add(name=name, number=number, type="TYPE_STRING")
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Names"))


_Names = _names_message()


def record_request(recorder: Recorder, metadata: Metadata, request: bytes) -> Recording:
    """Start the recording of a ModelInfer call. Of the metadata, the recorder keeps only ids and tags."""
    headers = {
        key.encode(): value.encode() if isinstance(value, str) else b64encode(value)
        for key, value in metadata
        if key != "content-encoding"  # which would make the worker try to inflate the message
    }
    recording = Recording(recorder, MODEL_INFER, headers | _PROTOBUF)
    try:
        names = _Names.FromString(request)
    except DecodeError:
        names = _Names()
    recording.name(*(getattr(names, name) for name in _NAMES))
    recording.request_data(request)
    recording.request_ended()
    return recording


def record_answer(recording: Recording, code: str, details: str, response: bytes) -> tuple[str, str]:
    """End the recording, which spools the call. Return the metadata entry that tells the caller its id."""
    headers = _PROTOBUF
    if code != "OK":
        # The message may quote the request. As a body, it is redacted like an HTTP server's complaint.
        headers, response = {b"content-type": b"application/json"}, orjson.dumps({"error": details or code})
    key, id = recording.response_began(HTTP_STATUS[code], headers)
    recording.response_data(response)
    recording.response_ended()
    return key.decode(), id.decode()
