"""The batches of OpenAI's Batch API. The registry keeps their lines, and the ingress replicas run them."""
