"""Test helpers that build and read the contents of a store, without training."""

from stedit.data.shards import Dataset, Manifest, Shard
from stedit.runs.checkpoints import Checkpoint, RankManifest, Sharding, ValidationScore
from stedit.runs.registry import MODEL_CARD
from stedit.storage.path import compute_checksum
from tests.support import record_run

FILE_BYTES = 1000


def add_run(store, name, *results, day=0, finished=True, study=None, **fields):
    """Record a run whose weights digest is unique, with the `RunRecord` `fields`."""
    run = record_run(store, name, *results, day=day, finished=finished, study=study)
    run.save_record(run.read_record().model_copy(update=fields))
    if finished:
        add_model(run.model_directory, name)
    return run


def add_model(directory, checksum="any"):
    (directory / "weights").write_bytes(bytes(FILE_BYTES))
    (directory / MODEL_CARD).write_bytes(f'{{"files": {{"weights": "{checksum}"}}}}'.encode())


def get_parent_fields(parent):
    """Return the record fields of a run that starts from the final model of `parent`."""
    location = parent.format_location(parent.model_directory)
    return {"parent": location, "parent_digest": parent.read_model_digest()}


def add_checkpoint(run, step, score=None):
    checkpoint = Checkpoint.from_step(run.checkpoint_directory, step, "attempt")
    (checkpoint.directory / "state.pt").write_bytes(bytes(FILE_BYTES))
    manifest = RankManifest(
        sharding=Sharding(workers=1, zero_stage=2, offload="none"),
        group_size=1,
        files={"state.pt": compute_checksum(bytes(FILE_BYTES))},
        validation=None if score is None else ValidationScore(score=score, loss=1),
    )
    checkpoint.write_manifest(manifest, 0)
    return checkpoint


def add_dataset(store, name, origin=None, shards_in=None, **row_counts):
    """Write a manifest, and a placeholder for one shard of each split in `row_counts`."""
    dataset = Dataset.from_name(store, name)
    splits = {split: [] for split in ("singles", "pairs", "validation", "test")}
    for split, row_count in row_counts.items():
        shard = Shard(file=f"{split}/00000.parquet", rows=row_count, sha256=f"{name}-{split}")
        splits[split].append(shard)
        if shards_in is None:
            (dataset.directory / shard.file).write_bytes(bytes(FILE_BYTES))
    dataset.write_manifest(Manifest(origin=origin or {}, splits=splits, shards_in=shards_in))
    return dataset


def read_tree(directory):
    """Return the content of every file under `directory`, by relative path."""
    return {name: (directory / name).read_bytes() for name in directory.list_file_sizes()}
