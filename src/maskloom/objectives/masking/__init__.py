"""Masked language modelling: by token, whole word, span or word weight."""
