import contextlib

intercepted_launches = contextlib.nullcontext
