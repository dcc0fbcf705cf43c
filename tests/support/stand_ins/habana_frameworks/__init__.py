"""A strict stand-in for the part of Intel's PyTorch bridge that Outrider uses. It computes on the CPU."""
