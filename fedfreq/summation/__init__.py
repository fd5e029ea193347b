"""Exact sums of the nodes' integer vectors, masked or plain: bytes in, bytes out, no transport."""

from fedfreq.summation.base import Sum
from fedfreq.summation.cohort import BREACH, Cohort, check_cohort
from fedfreq.summation.costs import Traffic, traffic
from fedfreq.summation.plain import PlainSum, plain_reply
from fedfreq.summation.residues import Layout
from fedfreq.summation.secure_node import secure_reply
from fedfreq.summation.secure_server import SecureSum

__all__ = [
    "BREACH",
    "Cohort",
    "Layout",
    "PlainSum",
    "SecureSum",
    "Sum",
    "Traffic",
    "check_cohort",
    "plain_reply",
    "secure_reply",
    "traffic",
]
