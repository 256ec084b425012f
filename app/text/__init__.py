"""From prompts to token ids, and from generated tokens to text, reasoning and tool calls."""
