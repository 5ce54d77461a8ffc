from functools import partial

import numpy as np
import pytest

from stedit.data.sampler import GlobalBatchSampler
from stedit.errors import RunError
from stedit.training.engine import has_finite_weights
from stedit.training.loop import TrainingCallbacks, run_steps
from tests.support import create_engine, generate_training_batches
from tests.training.attempts import load_short_recipe


def set_up_faulty_run(recipe, dataset, steps, value):
    """Set up training with `value` in the target at batch index 1 of each step in `steps`.

    Return the function that trains, the engine, the lists that collect logs, saved steps and
    notices, and the sampler.
    """

    def generate_batches():
        for step, columns in enumerate(generate_training_batches(dataset, recipe, "cooldown")):
            columns["target"][1, 0, 0] = value if step in steps else columns["target"][1, 0, 0]
            yield columns

    engine, logs, saves, notices = create_engine(recipe), [], [], []
    sampler = GlobalBatchSampler(
        dataset.list_row_groups("pairs"), recipe.train.batch_size, recipe.seed
    )
    callbacks = TrainingCallbacks(
        logs.append, lambda step, _: saves.append(step), notices.append, sampler.read_sample_ids
    )
    run = partial(run_steps, engine, generate_batches(), recipe, "cooldown", callbacks)
    return run, engine, logs, saves, notices, sampler


@pytest.mark.parametrize("value", [np.nan, np.inf])
@pytest.mark.parametrize(
    "settings",
    [
        "nano",
        "nano train.gradient_clip=0 train.micro_batch_size=2 train.zero_stage=1",
        "micro train.workers=1 model.single_blocks=1",
        "paper train.micro_batch_size=1",
        "lora",
    ],
)
@pytest.mark.slow
def test_single_non_finite_step_is_skipped_and_reported(
    process_group, base, dataset, settings, value
):
    run, engine, logs, saves, notices, sampler = set_up_faulty_run(
        load_short_recipe(settings, base=base), dataset, [2], value
    )
    run()
    assert has_finite_weights(engine) and saves == [6]
    assert [log.step for log in logs] == [1, 2, 4, 5, 6] and np.isfinite(
        [x.loss for x in logs]
    ).all()
    sample = next(sampler.read_rows(range(2, 3), range(1, 2)))[0]["id"]
    assert notices == [f"Skipped a step: the loss is not finite at step 3, on {sample}."]


def test_persistent_non_finite_loss_stops_run_before_any_checkpoint(process_group, dataset):
    run, engine, _, saves, _, sampler = set_up_faulty_run(
        load_short_recipe("nano"), dataset, range(1, 6), np.nan
    )
    with pytest.raises(
        RunError, match=f"at step 6, on {sampler.read_sample_ids(5, [1])[0]}, as in the 4"
    ):
        run()
    assert has_finite_weights(engine) and not saves
