"""Exact sums of the nodes' integer vectors, masked or plain: bytes in, bytes out, no transport."""

from fedfreq.summation.aggregators import AGGREGATORS, MODES, Aggregator, Floors, traffic
from fedfreq.summation.cohort import BREACH, Cohort, check_cohort
from fedfreq.summation.plain import PlainSum, plain_reply
from fedfreq.summation.residues import Layout
from fedfreq.summation.secure_node import secure_reply
from fedfreq.summation.secure_server import SecureSum
from fedfreq.summation.signed_node import Signer, signed_reply
from fedfreq.summation.signed_server import SignedSum

__all__ = [
    "AGGREGATORS",
    "BREACH",
    "MODES",
    "Aggregator",
    "Cohort",
    "Floors",
    "Layout",
    "PlainSum",
    "SecureSum",
    "SignedSum",
    "Signer",
    "check_cohort",
    "plain_reply",
    "secure_reply",
    "signed_reply",
    "traffic",
]
