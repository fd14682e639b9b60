"""Compares models on the same task.

    texts, pairs, labels ─▶ a task for each score ─▶ each model in turn ─▶ sums by document ─▶ intervals ─▶ table, page

A task is fixed from the text and the tokenizers, before any weights are loaded.
"""
