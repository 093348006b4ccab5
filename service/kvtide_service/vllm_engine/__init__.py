"""`--engine vllm`: vLLM's model runner, driven by kvtide's scheduler."""
