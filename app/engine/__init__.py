"""The text generation engine.

A request enters at `async_engine`, is tokenized by `input_processor`, and is run by `core`, whose `step()`
schedules a batch, runs the model, samples and processes the outputs.
"""
