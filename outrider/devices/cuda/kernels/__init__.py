"""Triton kernels. The order of every sum depends on the model's shape and a row's position, never on the batch.

The model's sizes are constants of a kernel. What varies between passes is read from a table or is never specialised
on, so a running server compiles nothing.
"""
