"""The names that the server answers to, their versions, and the state of the replicas behind them."""
