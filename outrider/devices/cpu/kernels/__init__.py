"""Batch-invariant Numba kernels, whose results do not depend on the number of threads either.

Each kernel takes the address of a record of arguments and does one share of the work. A program is a
list of such calls, so a whole forward pass can run without returning to Python.
"""
