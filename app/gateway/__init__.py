"""The path from a request to a model, for every protocol: resolve, route, admit, call and meter."""
