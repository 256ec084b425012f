"""What HTTP and gRPC share: request objects and their limits, headers, and token counts."""
