"""What the server takes. docs/serving.md states these."""

BODY_BYTES = 2**21
BODY_SECONDS = 30  # or a stalled upload would hold up a shutdown
REQUEST_TEXTS = 1_000
TEXT_CHARACTERS = 50_000

# Of the requests that are not yet answered. The largest request fits an empty queue.
QUEUE_TEXTS = 4_000
QUEUE_CHARACTERS = 2 * BODY_BYTES
RETRY_SECONDS = 1

SHUTDOWN_SECONDS = 120
