"""Code that runs on Ray Data, Train and Tune: cluster setup, workers and data loading."""
