"""What is predicted. Each objective is one module or folder."""

from maskloom.objectives.causal import Causal
from maskloom.objectives.custom import Custom
from maskloom.objectives.masking.mlm import MLM
from maskloom.objectives.objective import Objective, Ramp

__all__ = ["MLM", "Causal", "Custom", "Objective", "Ramp"]
