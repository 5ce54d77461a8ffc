"""Tests that compare memory estimates with the tensors that a real engine allocates."""

import gc
import weakref

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from benchmarks.miniature import MINIATURE, create_random_pipeline
from stedit.estimation.memory import estimate_training_memory
from stedit.training.loop import TrainingCallbacks, run_steps
from tests.support import create_engine, generate_training_batches, load_small_recipe


class LiveTensors(TorchDispatchMode):
    """Dispatch mode that tracks the peak bytes of live storages, like a GPU allocator."""

    def __init__(self):
        super().__init__()
        self.sizes, self.peak_bytes = {}, 0

    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        result = function(*arguments, **keywords or {})
        for tensor in tree_leaves(result):
            if isinstance(tensor, torch.Tensor) and not tensor.is_meta:
                storage = tensor.untyped_storage()
                if id(storage) not in self.sizes:
                    self.sizes[id(storage)] = storage.nbytes()
                    weakref.finalize(storage, self.sizes.pop, id(storage))
                    self.peak_bytes = max(self.peak_bytes, sum(self.sizes.values()))
        return result


@pytest.fixture(scope="module")
def wider_base(tmp_path_factory):
    size = {"num_layers": 2, "num_single_layers": 4, "num_attention_heads": 12}
    config = MINIATURE._replace(transformer=MINIATURE.transformer.model_copy(update=size))
    create_random_pipeline(config).save_pretrained(directory := tmp_path_factory.mktemp("wider"))
    return directory


@pytest.mark.parametrize(
    "settings",
    [
        "",
        "train.optimizer=adamw train.zero_stage=1",
        "train.optimizer=adamw train.zero_stage=2 train.precision=fp32",
        "train.activation_checkpointing=false train.micro_batch_size=8 train.batch_size=8",
        "model.lora_rank=8 train.zero_stage=2 train.micro_batch_size=8 train.batch_size=8",
    ],
)
@pytest.mark.slow
def test_estimated_peak_memory_matches_measured_training_step(
    process_group, wider_base, dataset, settings
):
    recipe = load_small_recipe(
        "paper", wider_base, "train.steps=2", "train.micro_batch_size=1", *settings.split()
    )
    batches = list(generate_training_batches(dataset, recipe, "cooldown"))
    with LiveTensors() as tracker:
        engine = create_engine(recipe)
        gc.collect()
        tracker.peak_bytes = 0
        run_steps(engine, batches, recipe, "cooldown", TrainingCallbacks())
    cuda_config = recipe.train.model_copy(update={"device": "cuda"})
    estimated = sum(
        estimate_training_memory(engine.module.model_spec, cuda_config).tensors.values()
    )
    print(f"planned {estimated / 1e6:.1f} MB, measured {tracker.peak_bytes / 1e6:.1f} MB")
    assert 0.95 < estimated / tracker.peak_bytes < 1.25
