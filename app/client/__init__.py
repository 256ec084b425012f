"""The generator in your own process, behind the OpenAI SDK."""
