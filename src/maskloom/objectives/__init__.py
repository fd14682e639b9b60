"""What is predicted: masked tokens, the next token, or the user's own choice."""

from maskloom.objectives.kinds import MLM, Causal, Custom, Objective, Ramp

__all__ = ["MLM", "Causal", "Custom", "Objective", "Ramp"]
