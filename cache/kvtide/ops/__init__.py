"""Operations on the KV in a device pool: formats, reads and writes, token moves and RoPE shifts."""
