"""Another server's model, reached through OpenAI's protocol."""
