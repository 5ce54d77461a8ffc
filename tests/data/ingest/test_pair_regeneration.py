import pytest

from stedit.config.loader import load_recipe
from stedit.data.ingest.pair_regeneration import fit_pairs_to_recipe
from stedit.data.shards import Dataset
from tests.datasets import prepare_test_dataset, write_icdar_directory


def read_pairs(dataset):
    return [row for group in dataset.list_row_groups("pairs") for row in group.read_rows()]


@pytest.mark.parametrize("records_settings", [True, False])
def test_pairs_equal_those_prepared_for_the_training_recipe(store, tmp_path, records_settings):
    images, paper = (
        write_icdar_directory(tmp_path / "images", 4),
        load_recipe("paper", ["data.seed=0"]),
    )
    for_nano = prepare_test_dataset(store, images, made_pairs=6).dataset
    for_paper = prepare_test_dataset(store, images, made_pairs=6, recipe=paper).dataset
    if not records_settings:  # As in a dataset of release 0.1.0.
        for_nano.write_manifest(for_nano.manifest.model_copy(update={"origin": {"sources": []}}))
    fitted = fit_pairs_to_recipe(store, Dataset(for_nano.directory), paper, map)
    assert read_pairs(fitted) == read_pairs(for_paper) != read_pairs(for_nano)
    assert fit_pairs_to_recipe(store, for_paper, paper, map) == for_paper
