"""Products with quantised weights. One emitter writes the code for each format and CPU as it is needed."""
