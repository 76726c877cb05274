"""Long numeric tensors, reshaped as text so that their numbers are never parsed."""

from msgspec import Raw

LONG = 128  # bytes, below which parsing is quicker


def spelled(text: bytes, batch: bool) -> Raw | None:
    """A list of finite numbers, or a matrix of them with rows of one width, in the shape for the line."""
    if text[0] != ord("[") or ord('"') in text:
        return None
    text = text.replace(b" ", b"")
    # A positive exponent stays in, and so fails the comparisons: it could stand for infinity.
    skeleton = text.translate(None, b"0123456789.").replace(b"e-", b"").replace(b"-", b"")
    commas = skeleton.count(b",", 0, skeleton.find(b"]"))
    row = b"[" + b"," * commas + b"]"
    if skeleton == row:
        return Raw(text) if commas else None
    rows = len(skeleton) // (len(row) + 1)
    if skeleton != b"[" + b",".join([row] * rows) + b"]" or (rows > 1 and not batch):
        return None
    inner = text[1:-1]
    if not commas:
        return Raw(b"[%b]" % inner.translate(None, b"[]")) if batch and b"[]" not in inner else None
    return Raw(b"[%b]" % inner.replace(b"[", b'{"output":[').replace(b"]", b"]}") if batch else inner)
