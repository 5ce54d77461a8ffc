"""Configs of FLUX-Fill's components, read without their weights. Fields are config.json keys."""

from pathlib import Path
from typing import NamedTuple

from pydantic import PositiveInt

from stedit.errors import InputError
from stedit.models.component_configs import ClipConfig, ComponentConfig, VaeConfig

FILL_DEV = "black-forest-labs/FLUX.1-Fill-dev"
_TIMESTEP_EMBEDDING_DIM = 256


class LinearShape(NamedTuple):
    """The input and output feature counts of a linear layer with a bias."""

    in_features: int
    out_features: int

    @property
    def parameter_count(self) -> int:
        return (self.in_features + 1) * self.out_features


class TransformerConfig(ComponentConfig):
    in_channels: PositiveInt
    out_channels: PositiveInt | None = None
    num_layers: int
    num_single_layers: int
    attention_head_dim: PositiveInt
    num_attention_heads: PositiveInt
    joint_attention_dim: PositiveInt
    pooled_projection_dim: PositiveInt
    guidance_embeds: bool = False
    axes_dims_rope: tuple[int, ...] = (16, 56, 56)

    @property
    def inner_dim(self) -> int:
        return self.attention_head_dim * self.num_attention_heads

    @property
    def packed_latent_channels(self) -> int:
        return self.out_channels or self.in_channels

    @property
    def block_count(self) -> int:
        return self.num_layers + self.num_single_layers

    def list_token_layers(self) -> dict[str, LinearShape]:
        """Return the blocks' per-token linear layers, by module name."""
        inner_dim = self.inner_dim
        square = LinearShape(inner_dim, inner_dim)
        up = LinearShape(inner_dim, 4 * inner_dim)
        down = LinearShape(4 * inner_dim, inner_dim)
        attention = {f"attn.to_{part}": square for part in "qkv"}
        double = attention | {f"attn.add_{part}_proj": square for part in "qkv"}
        double |= {"attn.to_out.0": square, "ff.net.0.proj": up, "ff.net.2": down}
        double |= {"attn.to_add_out": square, "ff_context.net.0.proj": up, "ff_context.net.2": down}
        single = attention | {"proj_mlp": up, "proj_out": LinearShape(5 * inner_dim, inner_dim)}
        block_types = [("", self.num_layers, double), ("single_", self.num_single_layers, single)]
        return {
            f"{prefix}transformer_blocks.{index}.{name}": layer
            for prefix, count, layers in block_types
            for index in range(count)
            for name, layer in layers.items()
        }

    @property
    def parameter_count(self) -> int:
        inner_dim = self.inner_dim
        embedder_inputs = [self.pooled_projection_dim, _TIMESTEP_EMBEDDING_DIM]
        if self.guidance_embeds:
            embedder_inputs.append(_TIMESTEP_EMBEDDING_DIM)
        modulation_count = 12 * self.num_layers + 3 * self.num_single_layers + 2
        layers = [
            *self.list_token_layers().values(),
            *(LinearShape(in_features, inner_dim) for in_features in embedder_inputs),
            *(LinearShape(inner_dim, inner_dim) for _ in embedder_inputs),
            LinearShape(self.in_channels, inner_dim),
            LinearShape(self.joint_attention_dim, inner_dim),
            LinearShape(inner_dim, modulation_count * inner_dim),
            LinearShape(inner_dim, self.packed_latent_channels),
        ]
        norm_weight_count = (
            4 * self.num_layers + 2 * self.num_single_layers
        ) * self.attention_head_dim
        return sum(layer.parameter_count for layer in layers) + norm_weight_count

    def estimate_flops(self, sequence_length: int) -> int:
        """Return the FLOPs of one forward pass at `sequence_length`.

        Double and single blocks both apply 12 × `inner_dim`² weights to each token.
        """
        return (
            self.block_count
            * sequence_length
            * self.inner_dim
            * (24 * self.inner_dim + 4 * sequence_length)
        )


class T5EncoderConfig(ComponentConfig):
    vocab_size: PositiveInt
    d_model: PositiveInt
    d_kv: PositiveInt
    d_ff: PositiveInt
    num_heads: PositiveInt
    num_layers: PositiveInt
    feed_forward_proj: str = "relu"

    @property
    def _matrix_weight_count(self) -> int:
        feed_forward = (3 if self.feed_forward_proj.startswith("gated") else 2) * self.d_ff
        return self.num_layers * self.d_model * (4 * self.num_heads * self.d_kv + feed_forward)

    @property
    def parameter_count(self) -> int:
        return self._matrix_weight_count + self.vocab_size * self.d_model

    def estimate_flops(self, sequence_length: int) -> int:
        attention = 2 * self.num_layers * self.num_heads * self.d_kv * sequence_length
        return 2 * sequence_length * (self._matrix_weight_count + attention)


class FluxBaseConfig(NamedTuple):
    transformer: TransformerConfig
    vae: VaeConfig
    t5: T5EncoderConfig

    @classmethod
    def read(cls, directory: Path) -> FluxBaseConfig:
        """Read the configs in `directory`; raise `InputError` if it is not a FLUX-Fill model."""
        flux = TransformerConfig.read(directory / "transformer")
        vae = VaeConfig.read(directory / "vae")
        t5 = T5EncoderConfig.read(directory / "text_encoder_2")
        clip = ClipConfig.read(directory / "text_encoder")
        packed_latent_channels = 4 * vae.latent_channels
        packed_mask_channels = 4 * vae.downsampling_factor**2
        requirements = {
            "in_channels": (
                flux.in_channels,
                2 * packed_latent_channels + packed_mask_channels,
                "inpainting with its VAE",
            ),
            "out_channels": (flux.packed_latent_channels, packed_latent_channels, "its VAE"),
            "joint_attention_dim": (flux.joint_attention_dim, t5.d_model, "its T5"),
            "pooled_projection_dim": (flux.pooled_projection_dim, clip.hidden_size, "its CLIP"),
        }
        for key, (actual, expected, reason) in requirements.items():
            if actual != expected:
                raise InputError(
                    f"{directory} is not a FLUX-Fill model such as {FILL_DEV}: its transformer has "
                    f"{key}={actual}, but {reason} needs {expected}"
                )
        if vae.downsampling_factor > 8:
            raise InputError(
                f"{directory}: the VAE's downsampling factor is {vae.downsampling_factor}; "
                "the maximum is 8"
            )
        return cls(flux, vae, t5)


FILL_DEV_CONFIG = FluxBaseConfig(
    TransformerConfig(
        in_channels=384,
        out_channels=64,
        num_layers=19,
        num_single_layers=38,
        attention_head_dim=128,
        num_attention_heads=24,
        joint_attention_dim=4096,
        pooled_projection_dim=768,
        guidance_embeds=True,
    ),
    VaeConfig(block_out_channels=(128, 256, 512, 512), layers_per_block=2, latent_channels=16),
    T5EncoderConfig(
        vocab_size=32128,
        d_model=4096,
        d_kv=64,
        d_ff=10240,
        num_heads=64,
        num_layers=24,
        feed_forward_proj="gated-gelu",
    ),
)
"""Hard-coded, so that a run can be planned before access to the gated model is granted."""
