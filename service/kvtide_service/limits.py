"""The most that the service accepts. Each is well above real use."""

MAX_PROMPT_TOKENS = 1 << 24
MAX_NEW_TOKENS = 1 << 24
SAFE_MESSAGE_BYTES = 4 << 20  # every service accepts this much, whatever its context
MAX_MESSAGE_BYTES = 4 * MAX_PROMPT_TOKENS + (1 << 20)
MAX_NAME_BYTES = 256  # of a request id, a session, a salt or an adapter
MAX_LEASE_ID = (1 << 53) - 1  # the largest integer that a JavaScript number holds safely
MAX_PRIORITY = 100
MAX_CALLS_PER_STREAM = 1 << 16
MAX_CALLS_PER_TENANT = 1 << 15  # open gRPC calls of one method
MAX_ANONYMOUS_CALLS = 256
MAX_CONNECTIONS = 8192
DEFAULT_LEASE_S = 10.0
MAX_LEASE_S = 300.0  # between renewals
MAX_LEASE_SEQUENCES = 1 << 20
MAX_AVOIDED_ENGINES = 1024
STALLED_READER_S = DEFAULT_LEASE_S  # a stream that takes no message for this long loses its requests
RESERVED_LOGPROB_TOKENS = 256  # a reader can always be this far behind in a request's logprobs
LOGPROB_MESSAGE_BYTES = 1 << 20  # of logprobs in one message. A longer backlog takes several
MAX_HANDOVERS = 64  # open calls of Export and Import
MAX_HANDOVERS_PER_TENANT = 16
HANDOVER_S = 10.0  # between two parts of an Export or an Import
PART_BYTES = 2 << 20
DEFAULT_LISTED = 1000  # requests in one answer
MAX_LISTED = 1 << 16
MAX_EXPLAINED = 64
MAX_RANGES = 64  # in one Retain
DEFAULT_RETAIN_S = 300.0
MAX_RETAIN_S = 86_400.0
MIN_DISK_BYTES = 1 << 20
MAX_WEIGHT = 1000


def message_bytes(max_seq_len: int) -> int:
    """gRPC buffers a whole message before it can be checked, so the limit is no larger than the context needs."""
    return min(MAX_MESSAGE_BYTES, max(SAFE_MESSAGE_BYTES, 5 * max_seq_len + (1 << 20)))
