"""What compiled kernels share: the decorator and its cache, buffers, random draws, and words from ids."""

ORDINARY = 8
"""The bit of a token's flags that is set unless it is special. It is here because this file imports no Numba."""
