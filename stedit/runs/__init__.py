"""The stored records of runs: settings, checkpoints, scores, and the choice of `best`."""
