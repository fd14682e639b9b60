from .accuracy import Evaluation, Passage, evaluate
from .calibration import CalibrationLoader
from .comparing.compare import compare
from .comparing.comparison import Comparison, Score
from .last_token import LastTokenLoader
from .timing import Latency, Timing, measure, summarize

__all__ = [
    "CalibrationLoader",
    "Comparison",
    "Evaluation",
    "LastTokenLoader",
    "Latency",
    "Passage",
    "Score",
    "Timing",
    "compare",
    "evaluate",
    "measure",
    "summarize",
]
