"""LocalAI's backend protocol over gRPC. It translates calls into calls of the gateway."""
