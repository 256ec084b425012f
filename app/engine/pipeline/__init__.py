"""Pipeline parallelism: one model, split by layers over several stages."""
