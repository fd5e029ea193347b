"""The columns of a sweep's table: the settings of a trial, and what it measured."""

from fedfreq.options import built_in_options

KNOWN = built_in_options()
# These belong to the sweep as a whole, or mean nothing in it.
NOT_SETTINGS = ("engine", "workers", "ray_address", "resume", "seed", "timeout", "table")
OPTIONS: dict[str, type] = {
    name: str if option.kind in (tuple, list) else option.kind
    for name, option in KNOWN.items()
    if name not in NOT_SETTINGS
}
EXTRAS: dict[str, type] = {
    "data": str,
    "masks": bool,
    "sizing": str,
    "threshold": float,
    "users_per_node": int,
}
SETTINGS = {"data": str} | OPTIONS | EXTRAS

# A trial may work these out itself. The column has what it used, and asked_NAME what it was given.
RESOLVED = (
    *("users", "nodes", "rounds", "cohort_size", "neighbours", "node_users"),
    *("rows", "width", "max_items", "variant", "passes", "adjacency"),
    *OPTIONS.keys() & {"cells"},
)

MEASURES = {
    "max_error": "largest error",
    "error_q99": "99th percentile of error",
    "error_q999": "99.9th percentile of error",
    "items_over_threshold": "items over the threshold",
    "bias": "mean signed error",
    "top_recall": "recall of the top 50",
    **{
        column: words
        for side in ("frequency", "mean")
        for column, words in {
            f"mse_{side}": f"MSE of {side}",
            f"top_mse_{side}": f"MSE of {side}, top 50",
            f"rare_mse_{side}": f"MSE of {side}, rarest third",
            f"middle_mse_{side}": f"MSE of {side}, middle third",
            f"common_mse_{side}": f"MSE of {side}, commonest third",
            f"constant_mse_{side}": "best constant guess",
            f"constant_top_mse_{side}": "best constant guess",
            f"coverage_{side}": f"coverage of the {side}'s interval",
        }.items()
    },
    **{
        f"{score}_{column}": f"{said} of the {column}"
        for column in ("total", "sum", "sd", "quantiles")
        for score, said in (("rmse", "RMS error"), ("coverage", "coverage"))
    },
    "gain_frequency": "gain in frequency",
    "gain_mean": "gain in mean",
    "fake_users": "fake users counted",
    "tampered": "share marked as tampered with",
    "protocol_threshold": "users who make a string found",
    "amplified_epsilon": "amplified epsilon",
    "epsilon_spent": "epsilon spent",
    "delta_spent": "delta spent",
    "noise_sigma": "sigma of a cell's noise",
    "noise_dispersion": "dispersion of the noise",
    "pairs_left_out": "share of pairs past the bound",
    "users_counted": "users counted",
    "rounds_failed": "rounds that failed",
    "cells": "cells in a vector",
    "bits": "bits in a cell",
    "upload_bytes_per_node": "bytes a node sends",
    "download_bytes_per_node": "bytes a node receives",
    "key_exchanges_per_node": "key exchanges a node",
    "mask_bytes_per_node": "bytes of mask a node",
    "collect_cpu_seconds": "CPU seconds to collect",
    "decode_cpu_seconds": "CPU seconds to estimate",
}

COLUMNS: dict[str, type] = {
    **dict.fromkeys(("trial", "point", "repeat", "seed"), int),
    **dict.fromkeys(("status", "error"), str),
    **SETTINGS,
    **{f"asked_{name}": SETTINGS[name] for name in RESOLVED},
    **dict.fromkeys(("sized_for", "trust"), str),
    **dict.fromkeys(("pilot", "one_cell_an_item"), bool),
    **dict.fromkeys(MEASURES, float),
    "versions": str,
}

ITEM_COLUMNS = ("item", "frequency", "true_frequency", "mean", "true_mean")


def words(column: str) -> str:
    return MEASURES.get(column, column.replace("_", " "))
