"""Tools for quantizing and scoring a model: calibration data, last-token accuracy, latency and throughput."""

from maskloom.evaluation.accuracy import Evaluation, Passage, evaluate
from maskloom.evaluation.calibration import CalibrationLoader
from maskloom.evaluation.last_token import LastTokenLoader
from maskloom.evaluation.timing import Latency, Timing, measure, summarize

__all__ = [
    "CalibrationLoader",
    "Evaluation",
    "LastTokenLoader",
    "Latency",
    "Passage",
    "Timing",
    "evaluate",
    "measure",
    "summarize",
]
