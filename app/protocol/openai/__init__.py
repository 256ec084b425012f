"""OpenAI's chat and text completion requests, which gRPC's messages are also translated into."""
