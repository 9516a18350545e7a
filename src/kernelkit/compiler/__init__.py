"""Turns TileLang programs into callables, for CUDA and for the CPU."""

import logging

import tilelang
from tilelang.language.eager import builder

from kernelkit.compiler.tracing import rewrite

tilelang.set_log_level("WARNING")
# Before it raises, the tracer logs pages of its own generated code.
logging.getLogger("tilelang.language.eager.builder").addFilter(lambda record: record.levelno < logging.CRITICAL)
builder.mutate = rewrite
