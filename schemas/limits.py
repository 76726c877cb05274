"""Past these a record is a dead letter. docs/limits.md lists the main ones for users.

Values are counted in the text before any is built, a shape is checked before anything is allocated for it,
and the size of a batch's lines is computed before the first is written. An agent returns to the event loop
after 0.1 s or 4 MiB of output, so only the cost of a single record can hold up a worker.
"""

MAX_MESSAGE_BYTES = 32 * 2**20
MAX_DEPTH = 128
# In one JSON text. Lists, objects and strings, keys among them, cost several times what a number does.
MAX_VALUES = 2**21
MAX_PARTS = 2**19
# Each of these costs microseconds of Python.
MAX_TENSORS = 2**14
MAX_FORM_PARTS = 2**10
MAX_PIECES = 2**10
MAX_CELLS = 2**18
MAX_STREAM_EVENTS = 2**17
MAX_STREAM_ITEMS = 2**13  # choices, or tool calls
MAX_REPLACEMENTS = 2**15  # matches in a text, or halves of surrogate pairs
MAX_RULE_STEPS = 2**18
MAX_SCRUBBED_BYTES = 16 * 2**20
MAX_ERROR_BYTES = 1000
MAX_NAME_BYTES = 200
MAX_TENSOR_VALUES = 2**23
MAX_DIMENSIONS = 32
# Rows that a message can ask for without spending bytes on each: empty rows, and lines of a batch.
# It also limits the strings in binary tensors, and a protobuf message may have twice as many fields.
MAX_ROWS = 2**16
MAX_ROWS_LAYOUT_BYTES = 32 * 2**20
MAX_OUTPUT_ROWS = 2**18  # of all the outputs of one call together
# Added to a key of a log line until it is free.
MAX_UNDERSCORES = 64
