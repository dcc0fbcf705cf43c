"""Numba kernels that give a row the same bits in any batch, on any number of threads.

Each kernel takes the address of a record of arguments and does one share of the work. A program is a
list of such calls, so a whole model pass can run without returning to Python.
"""
