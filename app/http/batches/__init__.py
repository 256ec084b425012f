"""OpenAI's Files API and Batch API, and the runner that sends a batch's lines through the other routes."""
