"""One module for each subcommand, with `configure` to declare its arguments and `run` to carry it out.

The docstring of `run` is the subcommand's help text. Slow imports go inside `run`, so that `--help` is fast.
"""
