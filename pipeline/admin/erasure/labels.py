"""Labels: those of the calls that match, and those that are filed under the value or mention it."""

import msgspec

from inferlog.pipeline.admin.erasure.place import Cleaned, Search, lines_in, packed
from inferlog.pipeline.store.layout import file_origin
from inferlog.pipeline.streams import LABELS
from inferlog.schemas.journal.commit_pb2 import File
from inferlog.schemas.messages.label import decode_stored, encode_label


class Labels:
    folder = LABELS.name

    def __init__(self, search: Search) -> None:
        self._search, self._target = search, search.target
        self._ids = search.ids() | search.target.texts

    def takes(self, file: File) -> bool:
        return self._search.covers(file.name) and file_origin(file.path) is not None

    def count(self, file: File, data: bytes) -> int | None:
        return sum(self._without(line) != line for line in lines_in(file, data)) or None

    def clean(self, file: File, data: bytes) -> Cleaned:
        return packed(file, filter(None, map(self._without, lines_in(file, data))))

    def _without(self, line: bytes) -> bytes:
        """What stays of a line."""
        search, label = self._search, decode_stored(line)
        call = label.model, label.id
        if not search.covers(label.model):
            return line
        if label.id in self._ids:
            if label.id in self._target.texts and call not in search.namesakes:
                return b""
            size = search.batch_sizes.get(call)
            if size and label.row is not None:
                if (*call, label.row) in search.calls:
                    return b""
            elif size:
                if not (isinstance(label.label, list) and len(label.label) == size):
                    return b""
                # The other rows of the batch keep their labels, and so their places.
                items = enumerate(label.label)
                label.label = [None if (*call, row) in search.calls else item for row, item in items]
                if all(item is None for item in label.label):
                    return b""
                line = encode_label(label)
        is_mentioned = self._target.may_be_in(line) and self._target.is_mentioned(
            msgspec.json.encode(label.label)
        )
        return b"" if is_mentioned else line
