"""stedit beside the best public system on the same base model. See docs/benchmarks.md."""
