"""The job file: defaults, then its YAML, then KEY=VALUE overrides, validated once."""
