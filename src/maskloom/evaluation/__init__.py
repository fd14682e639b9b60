"""What quantizing a model takes, costs and gains: calibration data, last-token accuracy, latency and throughput."""

from maskloom.evaluation.accuracy import Evaluation, Passage, evaluate
from maskloom.evaluation.last_token import LastTokenLoader

__all__ = ["Evaluation", "LastTokenLoader", "Passage", "evaluate"]
