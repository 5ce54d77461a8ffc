"""The Ray Data encoder stage on real pretrained weights: Stable Diffusion's VAE, and T5-small.

They are open stand-ins for FLUX's. The latents that training would get are decoded again, and
compared with the input images.

python -m benchmarks.real_encoders --recipe fast --sheet sheet.png
"""

from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory

import cv2
import numpy as np
import torch
import typer
from diffusers import AutoencoderKL
from transformers import AutoTokenizer, T5EncoderModel

from benchmarks.miniature import MINIATURE, create_random_pipeline
from stedit.cli import options
from stedit.config.loader import load_recipe
from stedit.data.sampler import GlobalBatchSampler
from stedit.distributed.dataloader import stream_batches
from stedit.distributed.dataset_writer import prepare_recipe_dataset
from stedit.distributed.placement import place_workers
from stedit.imaging.loading import encode_png
from stedit.models.batch_encoder import unpack_latents
from stedit.models.factory import load_frozen_encoders
from stedit.models.registry import get_model_spec
from stedit.storage.path import open_store
from stedit.training.batches import read_examples
from stedit.workflows.session import open_ray_session

VAE = "stabilityai/sd-vae-ft-mse"
T5 = "google-t5/t5-small"


def write_base(directory: Path) -> None:
    sizes = {"in_channels": 2 * 16 + 256, "out_channels": 16, "joint_attention_dim": 512}
    flux = MINIATURE.transformer.model_copy(update=sizes)
    pipeline = create_random_pipeline(MINIATURE._replace(transformer=flux))
    pipeline.register_modules(
        vae=AutoencoderKL.from_pretrained(VAE),
        text_encoder_2=T5EncoderModel.from_pretrained(T5),
        tokenizer_2=AutoTokenizer.from_pretrained(T5),
    )
    pipeline.save_pretrained(directory)


def main(recipe: options.Recipe = "fast", samples: int = 4, sheet: Path | None = None) -> None:
    with TemporaryDirectory() as temporary_directory:
        base = Path(temporary_directory, "base")
        write_base(base)
        overrides = [f"model.base={base}", "train.device=cpu", "train.workers=1", "train.steps=1"]
        overrides += [f"train.batch_size={samples}", f"data.pairs={samples}", "data.singles=1"]
        resolved_recipe = load_recipe(recipe, [*overrides, "data.validation=1", "data.test=1"])
        store = open_store(temporary_directory)
        with open_ray_session(store, None, "encode"):
            dataset = prepare_recipe_dataset(store, resolved_recipe)
            sampler = GlobalBatchSampler(
                dataset.list_row_groups("pairs"), samples, resolved_recipe.seed
            )
            placement = place_workers(resolved_recipe, store)
            [batch] = stream_batches(sampler, resolved_recipe, "cooldown", range(1), 0, placement)
        [examples] = read_examples(sampler, range(1), range(samples), resolved_recipe, "cooldown")
        frozen_encoders = load_frozen_encoders(
            get_model_spec(resolved_recipe.inputs, resolved_recipe.model), "cpu", "bf16"
        )
        column_count = resolved_recipe.inputs.width // 16

        def decode_tokens(tokens: np.ndarray) -> np.ndarray:
            latents = unpack_latents(torch.tensor(tokens).float(), column_count)
            pixels = frozen_encoders.codec.decode(latents)
            return (127.5 * (pixels + 1)).round().byte().numpy()

        targets = decode_tokens(batch["target"])
        psnr_values = [
            cv2.PSNR(image[: len(example.target)], example.target)
            for image, example in zip(targets, examples, strict=True)
        ]
        print(f"latents: standard deviation {batch['target'].astype(float).std():.2f}")
        print(f"decoded targets: PSNR {fmean(psnr_values):.1f} dB, at least {min(psnr_values):.1f}")
        if sheet:
            parts = np.split(batch["latents"], batch["latents"].shape[2] // 16, axis=2)
            rows = np.concatenate([*map(decode_tokens, parts), targets], axis=2)
            sheet.write_bytes(encode_png(np.concatenate(rows)))


if __name__ == "__main__":
    typer.run(main)
