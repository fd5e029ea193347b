"""The Flower Strategy and ServerApp."""

from .decoding import decode
from .strategy import FedFreq
from .vector_sum import secure_sum

__all__ = ["FedFreq", "decode", "secure_sum"]
