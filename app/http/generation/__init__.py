"""What the text generation protocols share: request fields, messages, tools and response writers."""
