"""OpenAI's chat and text completions and model list, and vLLM's tokenizer routes."""
