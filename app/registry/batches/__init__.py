"""The jobs of OpenAI's Batch API. Storage keeps each job's lines (requests), and the ingress runs them."""
