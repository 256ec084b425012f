"""Where the Triton kernels run in tests: on a GPU if there is one, and else in Triton's interpreter."""

import dataclasses
import functools

import pytest
import torch

interpreter = pytest.importorskip("triton.runtime.interpreter", reason="Triton is only built for Linux")

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
DTYPES = [torch.float32, torch.float16] + [torch.bfloat16] * (DEVICE.type == "cuda")  # not in the interpreter

# The interpreter spends over a third of its time on two things that change no result. It computes overflow
# checks that it evaluates only in debug mode, and it patches the language again whenever a kernel calls a
# function, although the kernel's launch has done so.
_builder, _patch_once = interpreter.interpreter_builder, functools.cache(interpreter._patch_lang)
_builder.options = dataclasses.replace(_builder.options, sanitize_overflow=_builder.options.debug)


def _call(function, *args, **options):
    _patch_once(function.fn)
    return function.rewrite()(*args, **options)


interpreter.InterpretedFunction.__call__ = _call
