"""Erases the pictures and other files of the calls that match."""

from inferlog.pipeline.admin.erasure.search import Cleaned, FileKind
from inferlog.schemas.calls.attachments import FILES
from inferlog.schemas.journal.commit_pb2 import File


class Files(FileKind):
    """A file has one row. A rewrite that leaves it none deletes it."""

    folder = FILES

    def takes(self, file: File) -> bool:
        """A caller can put any path in its request, so the checksum and the model must be right too."""
        return (file.name, file.path, file.sha256) in self._search.files

    def count(self, file: File, data: bytes) -> int | None:
        return 1

    def clean(self, file: File, data: bytes) -> Cleaned:
        return Cleaned(b"", 0)
