"""The `Denoiser` around diffusers' FLUX transformer."""

import math

import numpy as np
import torch
from diffusers import FlowMatchEulerDiscreteScheduler, FluxTransformer2DModel
from torch import Tensor, nn

from stedit.config.model_schema import FluxFillConfig, FluxScratchConfig
from stedit.imaging.conditioning import TextPrompt
from stedit.models.batch_encoder import Condition
from stedit.models.cuda_graphs import CudaGraphRunner, compile_blocks, is_compile_enabled
from stedit.models.denoiser import Denoiser, Velocity
from stedit.models.flux.fused_transformer import FusedFluxTransformer
from stedit.models.flux.initialization import init_adapters, init_weights, pad_input_layer
from stedit.models.flux.spec import INPUT_LAYER, TRANSFORMER, FluxSpec
from stedit.models.frozen_encoders import FrozenEncoders
from stedit.models.state_dict import (
    Files,
    Weights,
    read_base_weights,
    serialize_diffusers_component,
    serialize_weights,
)
from stedit.storage.hub import fetch_base

LORA_FILE = "pytorch_lora_weights.safetensors"


class FluxDenoiser(Denoiser):
    model_spec: FluxSpec
    # These get one timestep or a few text tokens per sample, so their gradients are low-rank.
    muon_excluded_patterns = ("norm", "time_text_embed", "context", "add_")

    def __init__(self, model_spec: FluxSpec) -> None:
        super().__init__()
        model = model_spec.model
        self.model_spec = model_spec
        self.transformer = FluxTransformer2DModel(**model_spec.transformer.model_dump())
        self.prediction = model.prediction if isinstance(model, FluxScratchConfig) else "velocity"
        self._guidance = self._training_guidance = None
        if isinstance(model, FluxFillConfig) and model_spec.fill_config.guidance_embeds:
            self._guidance = model.guidance
            self._training_guidance = model.get_training_guidance()
        ranks = {name: rank for name, (_, rank) in model_spec.list_adapters().items()}
        if ranks:
            self._add_lora(ranks)

    @staticmethod
    def create_initial_weights(model_spec: FluxSpec, seed: int) -> Weights:
        if isinstance(model_spec.model, FluxFillConfig):
            base_weights = read_base_weights(model_spec.model.base, TRANSFORMER)
            yield from pad_input_layer(model_spec, base_weights)
            yield from init_adapters(model_spec, seed)
        else:
            yield from init_weights(model_spec, seed)

    @staticmethod
    def restore_weights(model_spec: FluxSpec, stored_weights: Weights) -> Weights:
        if isinstance(model_spec.model, FluxFillConfig) and model_spec.uses_lora:
            base_weights = read_base_weights(model_spec.model.base, TRANSFORMER)
            yield from pad_input_layer(model_spec, base_weights)
        for name, tensor in stored_weights:
            yield name.removeprefix(f"{TRANSFORMER}."), tensor

    @staticmethod
    def get_stored_name(parameter: str) -> str:
        """Return the name of `parameter` without the module prefix and the infixes of peft."""
        name = parameter.removeprefix(f"{TRANSFORMER}.")
        return name.replace(".base_layer.", ".").replace(".default.", ".")

    def serialize_files(self, weights: Weights) -> Files:
        if self.model_spec.uses_lora:
            yield LORA_FILE, serialize_weights((f"{TRANSFORMER}.{name}", x) for name, x in weights)
        else:
            config = self.transformer.to_json_string()
            yield from serialize_diffusers_component(
                TRANSFORMER, config, self.get_stored_parameters(), weights
            )

    def checkpoint_activations(self) -> None:
        self.transformer.enable_gradient_checkpointing()

    def list_blocks(self) -> list[nn.Module]:
        return [*self.transformer.transformer_blocks, *self.transformer.single_transformer_blocks]

    def create_sampling_function(self, timesteps: Tensor, encoders: FrozenEncoders) -> Velocity:
        if isinstance(self.model_spec.model, FluxScratchConfig):
            return super().create_sampling_function(timesteps, encoders)
        _, pooled = encoders.embed_prompts(
            [TextPrompt()]
        )  # CLIP encodes only the fixed task prompt.
        device = self.transformer.device
        dtype = self.transformer.dtype
        positions = torch.cat(self._build_position_ids(device))
        network = FusedFluxTransformer(
            self.transformer, timesteps, self._guidance, pooled, positions
        )
        if is_compile_enabled():
            compile_blocks([*network.doubles, *network.singles])

        @CudaGraphRunner
        def compute_velocity(latent: Tensor, t: Tensor, *condition: Tensor) -> Tensor:
            image, text = _build_input_tokens(latent, Condition(*condition), dtype)
            return network(image, text, t).float()

        return lambda latent, t, condition: compute_velocity(latent, t, *condition)

    def _get_scheduler_timesteps(self, step_count: int) -> Tensor:
        """Return the base scheduler's sigmas, shape (steps + 1,).

        More image tokens shift them further toward noise.
        """
        # This module imports transformers, which a model from scratch does not require.
        from diffusers.pipelines.flux.pipeline_flux_fill import calculate_shift

        model = self.model_spec.model
        assert isinstance(model, FluxFillConfig)
        scheduler_directory = fetch_base(model.base) / "scheduler"
        scheduler = FlowMatchEulerDiscreteScheduler.from_pretrained(scheduler_directory)
        mu = calculate_shift(
            image_seq_len=math.prod(self.model_spec.grid),
            base_seq_len=scheduler.config.base_image_seq_len,
            max_seq_len=scheduler.config.max_image_seq_len,
            base_shift=scheduler.config.base_shift,
            max_shift=scheduler.config.max_shift,
        )
        scheduler.set_timesteps(sigmas=np.linspace(1, 1 / step_count, step_count), mu=mu)
        return scheduler.sigmas

    def _add_lora(self, ranks: dict[str, int]) -> None:
        from peft import LoraConfig

        # Alpha equals the rank, as diffusers assumes for a file that stores no alpha.
        rank = min(ranks.values())
        input_rank = {INPUT_LAYER: ranks[INPUT_LAYER]}
        config = LoraConfig(
            r=rank,
            lora_alpha=rank,
            rank_pattern=input_rank,
            alpha_pattern=input_rank,
            target_modules=list(ranks),
            init_lora_weights=False,
        )
        self.transformer.add_adapter(config)

    def forward(self, latent: Tensor, t: Tensor, condition: Condition) -> Tensor:
        """Return the `prediction` for `latent`, (batch, tokens, channels), at `t`, (batch,)."""
        # ZeRO-3 would count attribute access to a weight as a use, and invalidate its trace.
        dtype = next(self.parameters()).dtype
        image, text = _build_input_tokens(latent, condition, dtype)
        text_positions, image_positions = self._build_position_ids(latent.device)
        guidance = self._training_guidance if self.training else self._guidance
        output: Tensor = self.transformer(
            hidden_states=image,
            encoder_hidden_states=text,
            pooled_projections=condition.text_2.to(dtype),
            timestep=t,
            guidance=None if guidance is None else torch.full_like(t, guidance),
            img_ids=image_positions,
            txt_ids=text_positions,
        ).sample
        return output.float()

    def _build_position_ids(self, device: torch.device) -> tuple[Tensor, Tensor]:
        """Return the RoPE IDs of the text, (text_tokens, 3), and the image, (image_tokens, 3)."""
        rows, columns = (torch.arange(float(n), device=device) for n in self.model_spec.grid)
        text = torch.zeros(self.model_spec.text_tokens, 3, device=device)
        return text, torch.cartesian_prod(rows[:1], rows, columns)


def _build_input_tokens(
    latent: Tensor, condition: Condition, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """Return image tokens, (batch, tokens, in_channels), and text tokens, (batch, length, width).

    The image channels are in FLUX-Fill's order (latent, masked latent, mask), then the prompts.
    """
    masked, prompts = condition.latents.tensor_split([latent.shape[2]], dim=2)
    parts = (latent, masked, condition.mask, prompts)
    return torch.cat([part.to(dtype) for part in parts], dim=2), condition.text.to(dtype)
