"""Fits a vLLM source tree and its serving limits to a card. The core chooses every number."""
