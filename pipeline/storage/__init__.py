"""Files, manifests and leases of an output directory, on a local disk or an object store."""
