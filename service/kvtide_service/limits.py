"""The most that the service accepts. Each is well above real use."""

MAX_PROMPT_TOKENS = 1 << 24
MAX_NEW_TOKENS = 1 << 24
MAX_MESSAGE_BYTES = 4 * MAX_PROMPT_TOKENS + (1 << 20)
MAX_NAME_BYTES = 256  # of a request id or a salt
MAX_PRIORITY = 100
MAX_CALLS_PER_STREAM = 1 << 16
DEFAULT_LEASE_S = 10.0
MAX_LEASE_S = 300.0  # between renewals
