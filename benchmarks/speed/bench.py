"""Inputs shared by the baseline and stedit: one base model with random weights, and the images."""

import gc
from dataclasses import dataclass
from pathlib import Path

import torch
from diffusers import FluxFillPipeline
from PIL import Image
from skimage.data import coffee

from benchmarks.miniature import create_random_pipeline
from benchmarks.speed.baseline import Job
from stedit.config.loader import load_recipe
from stedit.config.schema import Device, Precision, Recipe
from stedit.models.flux.component_configs import FILL_DEV_CONFIG, FluxBaseConfig
from stedit.models.flux.initialization import pad_input_layer
from stedit.models.flux.spec import TRANSFORMER, FluxSpec
from stedit.models.registry import get_model_spec
from stedit.models.state_dict import DTYPES, Weights


def create_reduced_config(
    double_block_count: int, single_block_count: int, head_count: int
) -> FluxBaseConfig:
    """Return a FLUX-Fill config with fewer blocks or heads and the same encoder FLOP fraction."""
    full, vae, t5 = FILL_DEV_CONFIG
    depth = (double_block_count + single_block_count) / full.block_count
    width = head_count / full.num_attention_heads
    flux = {
        "num_layers": double_block_count,
        "num_single_layers": single_block_count,
        "num_attention_heads": head_count,
    }
    t5_sizes = {name: round(getattr(t5, name) * width) for name in ("d_model", "d_ff", "num_heads")}
    unit = 8 * max(1, round(vae.block_out_channels[0] * width * depth**0.5 / 8))
    widths = tuple(unit * x // vae.block_out_channels[0] for x in vae.block_out_channels)
    return FluxBaseConfig(
        full.model_copy(update=flux | {"joint_attention_dim": t5_sizes["d_model"]}),
        vae.model_copy(update={"block_out_channels": widths}),
        t5.model_copy(update=t5_sizes | {"num_layers": max(1, round(t5.num_layers * depth))}),
    )


def create_job(side: int, text: str = "HARBOR") -> Job:
    box = (side // 4, side * 3 // 8, side * 3 // 4, side // 2)
    return Job(Image.fromarray(coffee()).resize((side, side)), box, text)


@dataclass
class Bench:
    config: FluxBaseConfig
    device: Device
    directory: Path
    repetition_count: int
    overrides: list[str]

    def __post_init__(self) -> None:
        self.precision: Precision = "bf16" if self.device == "cuda" else "fp32"
        self.pipeline = self.create_pipeline()
        # The transformer's weights are passed in memory, so only its config is saved.
        self.pipeline.transformer.save_config(self.directory / TRANSFORMER)
        for name, component in self.pipeline.components.items():
            if name != TRANSFORMER:
                component.save_pretrained(self.directory / name)

    def create_pipeline(self) -> FluxFillPipeline:
        torch.set_default_dtype(DTYPES[self.precision])
        with torch.device(self.device):
            pipeline = create_random_pipeline(self.config)
        torch.set_default_dtype(torch.float32)
        pipeline.set_progress_bar_config(disable=True)
        return pipeline

    def load_recipe(self, name: str, *overrides: str) -> Recipe:
        device_overrides = [f"train.device={self.device}", f"train.precision={self.precision}"]
        return load_recipe(
            name, [f"model.base={self.directory}", *device_overrides, *self.overrides, *overrides]
        )

    def get_weights(self, recipe: Recipe) -> Weights:
        architecture = get_model_spec(recipe.inputs, recipe.model)
        assert isinstance(architecture, FluxSpec)
        return pad_input_layer(architecture, iter(self.pipeline.transformer.state_dict().items()))

    def release_memory(self) -> None:
        gc.collect()
        torch.cuda.empty_cache()
        torch.compiler.reset()
