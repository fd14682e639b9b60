"""What is predicted. Each objective is one module or folder; `objective.py` says what it must provide."""

from maskloom.objectives.causal import Causal
from maskloom.objectives.custom import Custom
from maskloom.objectives.diffusion import Diffusion
from maskloom.objectives.masking.mlm import MLM
from maskloom.objectives.objective import Objective, Ramp
from maskloom.objectives.span_corruption import SpanCorruption

__all__ = ["MLM", "Causal", "Custom", "Diffusion", "Objective", "Ramp", "SpanCorruption"]

BY_KIND: dict[str, type[Objective]] = {
    "mlm": MLM,
    "causal": Causal,
    "span_corruption": SpanCorruption,
    "diffusion": Diffusion,
}
"""The objectives by their names in YAML and commands. The first is the default."""
