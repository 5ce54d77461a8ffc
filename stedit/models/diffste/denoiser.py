"""diffusers' UNet with the character encoder, on a pretrained base or from scratch."""

import functools

import torch
from diffusers import DDIMScheduler, UNet2DConditionModel
from torch import Tensor, nn

from stedit.config.model_schema import DiffSteInpaintingConfig, DiffSteScratchConfig
from stedit.models.batch_encoder import Condition, pack_latents, unpack_latents
from stedit.models.denoiser import Denoiser
from stedit.models.diffste.attention import (
    CharacterEncoder,
    DualAttention,
    TokenEncoder,
    compute_sinusoidal_embedding,
)
from stedit.models.diffste.spec import FREQUENCY_COUNT, SUBWORD_VOCAB_SIZE, UNET, DiffSteSpec
from stedit.models.flow_matching import compute_latent_std
from stedit.models.state_dict import (
    Files,
    Weights,
    read_base_weights,
    serialize_diffusers_component,
    serialize_weights,
)
from stedit.storage.hub import fetch_base

ENCODERS_FILE = "encoders.safetensors"
"""The file for the weights that are not part of diffusers' UNet."""


class _DualEncoderUNet(Denoiser):
    model_spec: DiffSteSpec
    muon_excluded_patterns = ("embedding", "time_emb", ".place.")

    def __init__(self, model_spec: DiffSteSpec) -> None:
        super().__init__()
        self.model_spec = model_spec
        model = model_spec.model
        self.unet = UNet2DConditionModel.from_config(model_spec.unet.model_dump())
        self.characters = CharacterEncoder(model) if model.characters else None
        if model.characters:
            for name, layer in list(self.unet.named_modules()):
                if name.endswith(".attn2"):
                    layer.set_processor(DualAttention(layer, model))

    @staticmethod
    def get_stored_name(parameter: str) -> str:
        return parameter.removeprefix(f"{UNET}.")

    def get_stored_parameters(self) -> dict[str, nn.Parameter]:
        """Return the parameters by stored name, starting with those of diffusers' UNet."""
        return self._get_unet_parameters() | super().get_stored_parameters()

    def _get_unet_parameters(self) -> dict[str, nn.Parameter]:
        """Return the UNet's parameters, without those of the `DualAttention` processors."""
        return {name: x for name, x in self.unet.named_parameters() if ".processor." not in name}

    def serialize_files(self, weights: Weights) -> Files:
        yield from serialize_diffusers_component(
            UNET, self.unet.to_json_string(), self._get_unet_parameters(), weights
        )
        yield ENCODERS_FILE, serialize_weights(weights)

    def checkpoint_activations(self) -> None:
        self.unet.enable_gradient_checkpointing()

    @classmethod
    def _create_random_weights(cls, model_spec: DiffSteSpec, seed: int, with_unet: bool) -> Weights:
        """Return torch's default initialization of each layer, with embeddings scaled by 0.3.

        Unless `with_unet`, return only the layers that DiffSTE adds.
        """
        network = cls.create_empty(model_spec, "meta", "fp32")
        skipped_names = () if with_unet else network._get_unet_parameters()
        initialized: dict[str, Tensor] = {}
        with torch.random.fork_rng(devices=[]), torch.no_grad():
            torch.manual_seed(seed)
            for name, layer in network.named_modules():
                prefix = cls.get_stored_name(name)
                if hasattr(layer, "reset_parameters") and f"{prefix}.weight" not in skipped_names:
                    layer.to_empty(device="cpu").reset_parameters()
                    if isinstance(layer, nn.Embedding):
                        layer.weight *= 0.3
                    initialized |= {f"{prefix}.{key}": x for key, x in layer.state_dict().items()}
        return iter(initialized.items())

    def _unpack_tokens(self, *tokens: Tensor) -> list[Tensor]:
        """Unpack each of `tokens` from (batch, H/2 * W/2, 4 * C) to fp32 (batch, C, H, W)."""
        return [unpack_latents(part.float(), self.model_spec.grid[1]) for part in tokens]

    def _run_unet(
        self, unet_inputs: list[Tensor], timestep: Tensor, instruction: Tensor, characters: Tensor
    ) -> Tensor:
        """Run the UNet on `unet_inputs`, each (batch, C, H, W); return (batch, C_out, H, W).

        `timestep` has shape (batch,), `instruction` (batch, text_tokens, width), and `characters`
        (batch, longest + 1).
        """
        # ZeRO-3 would count attribute access to a weight as a use, and invalidate its trace.
        dtype = next(self.parameters()).dtype
        instruction = instruction.to(dtype)
        encoder_states: Tensor | tuple[Tensor, Tensor] = instruction
        if self.characters:
            encoder_states = (instruction, self.characters(characters))
        sample = torch.cat(unet_inputs, dim=1).to(dtype)
        return self.unet(sample, timestep, encoder_states).sample.float()


class InpaintingDenoiser(_DualEncoderUNet):
    """The denoiser on a Stable Diffusion base.

    The base's 1,000 timesteps are points on the flow's path, up to a scale factor.
    """

    prediction = "noise"

    @staticmethod
    def create_initial_weights(model_spec: DiffSteSpec, seed: int) -> Weights:
        assert isinstance(model_spec.model, DiffSteInpaintingConfig)
        yield from read_base_weights(model_spec.model.base, UNET)
        yield from InpaintingDenoiser._create_random_weights(model_spec, seed, with_unet=False)

    @functools.cached_property
    def _scheduler(self) -> DDIMScheduler:
        assert isinstance(self.model_spec.model, DiffSteInpaintingConfig)
        return DDIMScheduler.from_pretrained(fetch_base(self.model_spec.model.base) / "scheduler")

    @functools.cached_property
    def _flow_times(self) -> Tensor:
        """Return the flow time t of each of the base's timesteps, shape (num_train_timesteps,)."""
        signal_scale = self._scheduler.alphas_cumprod.sqrt()
        noise_scale = (1 - self._scheduler.alphas_cumprod).sqrt()
        return noise_scale / (noise_scale + signal_scale)

    def compute_flow_time(self, progress: Tensor) -> Tensor:
        flow_times = self._flow_times.to(progress.device)
        indices = (progress * len(flow_times)).long().clamp(max=len(flow_times) - 1)
        return torch.where(progress > 0, flow_times[indices], 0)

    def _get_scheduler_timesteps(self, step_count: int) -> Tensor:
        self._scheduler.set_timesteps(step_count)
        timesteps = self._scheduler.timesteps.clamp(max=len(self._flow_times) - 1)
        return torch.cat([self._flow_times[timesteps], torch.zeros(1)])

    def forward(self, latent: Tensor, t: Tensor, condition: Condition) -> Tensor:
        """Predict the noise in `latent`, shape (batch, tokens, channels), at `t`, (batch,)."""
        scaled = latent / compute_latent_std(t)[:, None, None]
        noisy, masked, mask = self._unpack_tokens(scaled, condition.latents, condition.mask)
        timestep = torch.searchsorted(self._flow_times.to(t.device), t.contiguous())
        # diffusers' pipeline downsamples the mask to the first pixel of each latent.
        unet_inputs = [noisy, mask[:, :1], masked]
        return pack_latents(self._run_unet(unet_inputs, timestep, condition.text, condition.text_2))


class FromScratchDenoiser(_DualEncoderUNet):
    """A small UNet that learns to render text within minutes. docs/method.md gives the design."""

    prediction = "clean"

    def __init__(self, model_spec: DiffSteSpec) -> None:
        super().__init__(model_spec)
        model = model_spec.model
        assert isinstance(model, DiffSteScratchConfig)
        self.instruction = TokenEncoder(
            SUBWORD_VOCAB_SIZE, model.text_tokens, model.instruction_width, 4
        )
        self._plane_channels = [model.luma_channels, model.chroma_channels, model.chroma_channels]

    @staticmethod
    def create_initial_weights(model_spec: DiffSteSpec, seed: int) -> Weights:
        for name, tensor in FromScratchDenoiser._create_random_weights(
            model_spec, seed, with_unet=True
        ):
            # Every block starts as the identity, and the output near the masked image.
            if ".conv2." in name or ".proj_out." in name:
                tensor = tensor * 0
            elif "conv_out" in name:
                tensor = tensor * 0.3
            yield name, tensor

    def _get_scheduler_timesteps(self, step_count: int) -> Tensor:
        raise AssertionError("a model from scratch has no scheduler: sampler.shift is required")

    def forward(self, latent: Tensor, t: Tensor, condition: Condition) -> Tensor:
        """Predict the clean latent from `latent`, (batch, tokens, channels), at `t`, (batch,)."""
        # The best linear estimate of the clean latent, which is zero for pure noise.
        clean_estimate = latent * ((1 - t) / compute_latent_std(t) ** 2)[:, None, None]
        noisy, masked, mask = self._unpack_tokens(clean_estimate, condition.latents, condition.mask)
        grid_embedding = _compute_grid_embedding(*noisy.shape[2:]).to(t.device)
        position_embedding = grid_embedding.expand(len(t), -1, -1, -1)
        unet_inputs = [noisy, mask.mean(1, keepdim=True), masked, position_embedding]
        instruction = self.instruction(condition.text)
        output = self._run_unet(unet_inputs, 1000 * t, instruction, condition.text_2)
        background, strokes, color = output.split(
            [sum(self._plane_channels), max(self._plane_channels), 3], dim=1
        )
        # The codec is linear, so text is its strokes times its color relative to the background.
        foreground = [
            strokes[:, :channel_count] * color[:, [plane]]
            for plane, channel_count in enumerate(self._plane_channels)
        ]
        return pack_latents(masked + background + torch.cat(foreground, dim=1))


@functools.cache
def _compute_grid_embedding(row_count: int, column_count: int) -> Tensor:
    """Return a latent grid's position embedding, shape (3 * FREQUENCY_COUNT, rows, columns)."""
    with torch.inference_mode(False):
        y, x = torch.meshgrid(
            [(torch.arange(n) + 0.5) / n for n in (row_count, column_count)], indexing="ij"
        )
        x_embedding = compute_sinusoidal_embedding(x)
        y_cosines = compute_sinusoidal_embedding(y)[..., FREQUENCY_COUNT:]
        return torch.cat([x_embedding, y_cosines], dim=2).permute(2, 0, 1)
