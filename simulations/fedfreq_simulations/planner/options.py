"""The options of a run that a plan takes too. It imports nothing, for the sake of `--help`."""

READING = (
    *("user", "item", "value", "count", "delimiter", "encoding"),
    *("value_range", "domain", "keys"),
)
SETTINGS = (
    *("users", "nodes", "node_users", "rounds", "cohort_size", "protocol", "estimator"),
    *("epsilon", "delta", "adjacency", "colluders", "max_dropout", "trust_mode"),
)
