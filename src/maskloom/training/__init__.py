"""`maskloom train`. Start at `setting_up.py`, which sets a run up from top to bottom.

options ─▶ model ─┐
           data ──┼─▶ loop ─▶ folder: checkpoints, the model, the report
       optimizer ─┘
"""
