"""The ops in vLLM."""
