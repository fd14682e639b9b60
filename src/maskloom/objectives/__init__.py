"""What is predicted. Each objective is one module or folder; `objective.py` says what it must provide."""

from maskloom.objectives.causal import Causal as Causal
from maskloom.objectives.custom import Custom as Custom
from maskloom.objectives.diffusion import Diffusion as Diffusion
from maskloom.objectives.masking.mlm import MLM as MLM
from maskloom.objectives.objective import Objective as Objective
from maskloom.objectives.objective import Ramp as Ramp
from maskloom.objectives.span_corruption import SpanCorruption as SpanCorruption

BY_KIND: dict[str, type[Objective]] = {
    "mlm": MLM,
    "causal": Causal,
    "span_corruption": SpanCorruption,
    "diffusion": Diffusion,
}
"""The objectives by their names in YAML and commands. The first is the default."""
