"""Default values that a workflow shares with its command. `stedit --help` imports this module."""

MAX_IMAGE_SIDE = 2048
MAX_SKIPPED_FRACTION = 0.25
HOLDOUT_FRACTION = 0.2
MAX_HOLDOUT_IMAGES = 5000
"""The default hold-out's cap per source. A 95% interval of accuracy is then at most ±0.014."""
GPU_MEMORY_GB = 80
GPU_TFLOPS = 312
ASSUMED_MFU = 0.25
LANGUAGE_TEST_SAMPLES = 100
RATING_SAMPLES = 50
PRUNE_KEEP_COUNT = 1
SERVER_HOST = "127.0.0.1"
SERVER_PORT = 8000
SERVER_BATCH_SIZE = 8
SERVER_QUEUE_SIZE = 128
