"""Configs of the components that the model families share. Fields are config.json keys."""

from pathlib import Path
from typing import Self

from pydantic import BaseModel, ConfigDict, PositiveInt, ValidationError

from stedit.errors import InputError
from stedit.storage.hub import read_settings

# The encoders split a batch into micro-batches of these sizes, which bounds their memory.
TEXT_TOKENS_PER_PASS = 4096
VAE_PIXELS_PER_PASS = 1 << 19
_VAE_ACTIVATION_FACTOR = 4
"""Peak activation elements per pixel, in multiples of the layer's width; measured."""


class ComponentConfig(BaseModel):
    model_config = ConfigDict(frozen=True)

    @classmethod
    def read(cls, directory: Path) -> Self:
        """Read config.json in `directory`; raise `InputError` if it is invalid."""
        try:
            return cls.model_validate(read_settings(directory / "config.json"))
        except ValidationError as error:
            first_error = error.errors()[0]
            reason = " ".join([*map(str, first_error["loc"]), f"({first_error['msg']})"])
            raise InputError(
                f"{directory}/config.json is incompatible with this recipe: {reason}"
            ) from None


class VaeConfig(ComponentConfig):
    block_out_channels: tuple[PositiveInt, ...]
    layers_per_block: PositiveInt
    latent_channels: PositiveInt

    @property
    def downsampling_factor(self) -> int:
        """Return the downsampling factor: pixels along one side of a latent."""
        return 2 ** (len(self.block_out_channels) - 1)

    @staticmethod
    def get_micro_batch_size(pixel_count: int) -> int:
        """Return the micro-batch size for images of `pixel_count` pixels."""
        return max(1, VAE_PIXELS_PER_PASS // pixel_count)

    def estimate_peak_activations(self, pixel_count: int, batch_size: int) -> int:
        """Return the peak number of activation elements for a batch of images."""
        image_count = min(batch_size, self.get_micro_batch_size(pixel_count))
        return _VAE_ACTIVATION_FACTOR * image_count * pixel_count * max(self.block_out_channels[:2])

    @property
    def parameter_count(self) -> int:
        """Estimate the parameter count within 1%, from the 3×3 convolutions and attention."""
        encoder = self._count_level_weights(self.block_out_channels, self.layers_per_block)
        decoder = self._count_level_weights(
            self.block_out_channels[::-1], self.layers_per_block + 1
        )
        return sum(encoder) + sum(decoder) + 2 * self._mid_block_weight_count

    def estimate_flops(self, pixel_count: int) -> int:
        """Estimate the FLOPs to encode one image, within a few percent."""
        level_weights = self._count_level_weights(self.block_out_channels, self.layers_per_block)
        stride_savings = [
            9 * out_channels**2 * 3 // 4 for out_channels in self.block_out_channels[:-1]
        ] + [0]
        # A level's last convolution has stride 2, so it does a quarter of the work.
        levels = enumerate(zip(level_weights, stride_savings, strict=True))
        macs_per_pixel = sum((weights - saving) / 4**level for level, (weights, saving) in levels)
        latent_count = pixel_count // self.downsampling_factor**2
        mid_block_macs = latent_count * (
            self._mid_block_weight_count + 2 * latent_count * self.block_out_channels[-1]
        )
        return round(2 * (pixel_count * macs_per_pixel + mid_block_macs))

    @property
    def _mid_block_weight_count(self) -> int:
        return (4 * 9 + 4) * self.block_out_channels[-1] ** 2

    @staticmethod
    def _count_level_weights(level_channels: tuple[int, ...], layer_count: int) -> list[int]:
        """Return the number of convolution weights at each resolution level."""
        counts = []
        in_channels = level_channels[0]
        for level, out_channels in enumerate(level_channels, 1):
            # The first convolution changes the width; all the others are width × width.
            square_convolutions = 2 * layer_count - 1
            if level < len(level_channels):
                square_convolutions += 1  # The resampler.
            count = 9 * out_channels * (in_channels + square_convolutions * out_channels)
            if in_channels != out_channels:
                count += in_channels * out_channels  # The 1×1 shortcut.
            counts.append(count)
            in_channels = out_channels
        return counts


class ClipConfig(ComponentConfig):
    hidden_size: PositiveInt
    intermediate_size: PositiveInt = 2048
    num_hidden_layers: PositiveInt = 12
    max_position_embeddings: PositiveInt = 77
    vocab_size: PositiveInt = 49408

    @property
    def matrix_weight_count(self) -> int:
        """Return the number of weights in the attention and MLP matrices."""
        width = self.hidden_size
        return self.num_hidden_layers * width * (4 * width + 2 * self.intermediate_size)

    @property
    def parameter_count(self) -> int:
        return self.matrix_weight_count + self.vocab_size * self.hidden_size
