"""Key-value protocols under local differential privacy: PrivKV, PrivKVM and PCKV."""
