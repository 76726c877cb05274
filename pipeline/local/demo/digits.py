"""Handwritten digits: as PNG uploads, as a classifier that reads those, and as training examples."""

import struct
import zlib
from collections.abc import Iterator
from email import message_from_bytes
from importlib.resources import as_file, files

import numpy as np

from inferlog.pipeline.local.demo.model import Classifier, Row
from inferlog.pipeline.local.demo.server import Body
from inferlog.schemas.tensor import Array

ROUTE = "/models/digits/predict"
CREDIT = "by E. Alpaydin and C. Kaynak, UCI Machine Learning Repository, CC BY 4.0"
_UPLOADS, _TRAINED_ON = slice(-10, None), slice(300)
_SIDE, _ZOOM = 8, 12  # An image has 8 by 8 pixels, which is too small to see in a browser.
_WHITE, _SHADE = 255, 15  # Its pixels go from 0 to 16, and each step is this much darker.


class Digits:
    def __init__(self) -> None:
        with as_file(files(__package__) / "digits.csv.gz") as path:
            table = np.loadtxt(path, np.int64, delimiter=",")
        self._images, self._labels = table[:, :-1], table[:, -1]
        self._model = Classifier(self._images[_TRAINED_ON], self._labels[_TRAINED_ON])

    def picture_of(self, number: str) -> bytes:
        """Return a PNG of a number such as "4071" in handwriting."""
        return _to_png(np.array([self._images[self._labels == int(digit)][0] for digit in number]))

    def uploads(self) -> dict[str, Body]:
        """Return multipart forms with one picture each, by the id of their call."""
        images = enumerate(self._images[_UPLOADS], 1)
        return {f"upload-{number}": _form(_to_png(image)) for number, image in images}

    def answer(self, request: Body) -> tuple[int, Body]:
        """Say which digit an upload shows."""
        form = message_from_bytes(f"Content-Type: {request.content_type}\r\n\r\n".encode() + request.content)
        picture = next(part for part in form.walk() if part.get_filename()).get_payload(decode=True)
        assert isinstance(picture, bytes)
        (scores,) = self._model.scores(_from_png(picture))
        return 200, Body.of_json({"digit": int(scores.argmax()), "confidence": round(scores.max().item(), 4)})

    def examples(self) -> Iterator[Row]:
        """Yield each image with its label, as `inferlog send examples` takes it."""
        for number, (image, label) in enumerate(zip(self._images, self._labels, strict=True)):
            yield {
                "dataset": "digits",
                "id": f"image-{number}",
                "split": "train" if number % 5 else "test",
                "features": image.tolist(),
                "label": int(label),
            }


def _form(picture: bytes) -> Body:
    head = b'Content-Disposition: form-data; name="image"; filename="digit.png"\r\nContent-Type: image/png'
    content = b"--boundary\r\n%b\r\n\r\n%b\r\n--boundary--\r\n" % (head, picture)
    return Body(content, "multipart/form-data; boundary=boundary")


def _to_png(images: Array) -> bytes:
    """Return a greyscale PNG with the images side by side."""
    pixels = np.concatenate(images.reshape(-1, _SIDE, _SIDE), axis=1).repeat(_ZOOM, 0).repeat(_ZOOM, 1)
    height, width = pixels.shape
    lines = np.insert(_WHITE - _SHADE * pixels, 0, 0, axis=1)  # A line starts with its filter: 0 is none.
    chunks = (
        b"IHDR" + struct.pack(">IIB4x", width, height, 8),
        b"IDAT" + zlib.compress(lines.astype(np.uint8).tobytes()),
        b"IEND",
    )
    framed = (struct.pack(">I", len(one) - 4) + one + struct.pack(">I", zlib.crc32(one)) for one in chunks)
    return b"\x89PNG\r\n\x1a\n" + b"".join(framed)


def _from_png(picture: bytes) -> Array:
    """Return the one image that `_to_png` wrote, as a row of features. It reads no other PNG."""
    data = zlib.decompressobj().decompress(picture.partition(b"IDAT")[2])
    lines = np.frombuffer(data, np.uint8).reshape(_SIDE * _ZOOM, -1)
    return (_WHITE - lines[::_ZOOM, 1::_ZOOM].reshape(1, -1)) // _SHADE
