"""A file of labels to Kafka."""

import tempfile
from collections.abc import Iterator

from inferlog.client.messages import label_key
from inferlog.pipeline.evaluation.file import LabelFile
from inferlog.pipeline.kafka.send import Message, send_all
from inferlog.pipeline.settings import Settings
from inferlog.schemas.messages.label import decode_label, encode_label


def send_labels(settings: Settings, file: LabelFile) -> int:
    """All of the file is read first, so that a bad line leaves nothing half sent."""
    with tempfile.TemporaryFile() as checked:
        checked.writelines(map(encode_label, file))
        checked.seek(0)

        def messages() -> Iterator[Message]:
            for number, line in enumerate(checked, 1):
                # One key, and so one partition, keeps a correction behind the label that it corrects.
                yield Message(f"label {number}", line[:-1], label_key(decode_label(line).id))

        return send_all(settings, settings.labels.topics[0], messages())
