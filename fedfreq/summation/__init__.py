"""Exact sums of the nodes' integer vectors, masked or plain: bytes in, bytes out, no transport."""

from fedfreq.summation.aggregators import AGGREGATORS, Aggregator, traffic
from fedfreq.summation.cohort import BREACH, Cohort, check_cohort
from fedfreq.summation.plain import PlainSum, plain_reply
from fedfreq.summation.residues import Layout
from fedfreq.summation.secure_node import secure_reply
from fedfreq.summation.secure_server import SecureSum

__all__ = [
    "AGGREGATORS",
    "BREACH",
    "Aggregator",
    "Cohort",
    "Layout",
    "PlainSum",
    "SecureSum",
    "check_cohort",
    "plain_reply",
    "secure_reply",
    "traffic",
]
