"""Turns prompts into token ids, and generated tokens into text, reasoning and tool calls."""
