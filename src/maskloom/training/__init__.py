"""`maskloom train`. Start at `run.py`, which sets a run up from top to bottom.

options ─▶ model ─┐
           data ──┼─▶ loop ─▶ folder: checkpoints, the model, the report
       optimizer ─┘
"""
