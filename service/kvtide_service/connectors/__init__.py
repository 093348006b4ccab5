"""The code that runs inside vLLM's or SGLang's processes. It must import nothing that kvtide-light lacks."""
