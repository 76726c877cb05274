"""Sends a file of labels to Kafka."""

import tempfile

from inferlog.client.messages import label_key
from inferlog.pipeline.evaluation.file import LabelFile
from inferlog.pipeline.kafka.send import Message, send_all
from inferlog.pipeline.settings import Settings
from inferlog.schemas.messages.label import decode_label, encode_label


def send_labels(settings: Settings, file: LabelFile) -> int:
    """Return the number sent. All of the file is read first, so that a bad line leaves nothing half sent."""
    with tempfile.TemporaryFile() as checked:
        checked.writelines(map(encode_label, file))
        checked.seek(0)
        # One key, and so one partition, keeps a correction behind the label that it corrects.
        messages = (
            Message(f"label {number}", line[:-1], label_key(decode_label(line).id))
            for number, line in enumerate(checked, 1)
        )
        return send_all(settings, settings.labels.topics[0], messages)
