"""An inference-only FLUX transformer with the same output, from fewer weights and kernels.

The tests compare it with diffusers' transformer, which is the one used in training.
"""

from collections.abc import Iterator
from typing import Any

import torch
from diffusers import FluxTransformer2DModel
from einops import rearrange
from torch import Tensor, nn
from torch.nn.functional import layer_norm, linear, rms_norm, scaled_dot_product_attention, silu

_EPSILON = 1e-6


class _FusedLinear(nn.Module):
    """Linear layers that share an input, fused because narrow matmuls leave half of a GPU idle.

    `order` permutes the concatenated output features.
    """

    def __init__(self, *layers: Any, order: Tensor | slice = slice(None)) -> None:
        super().__init__()
        self.weight = torch.cat([layer.weight for layer in layers])[order]
        self.bias = torch.cat([layer.bias for layer in layers])[order]
        if (self.weight.device.type, self.weight.dtype) == ("cpu", torch.float32):
            self.weight = self.weight.T.contiguous().T  # Column-major is faster on a CPU.
        # A LoRA is not merged, because bf16 rounding would lose most of its update.
        self.lora = None
        if hasattr(layers[0], "lora_A"):
            down = torch.cat([layer.lora_A.default.weight for layer in layers])
            up = torch.block_diag(*(layer.lora_B.default.weight for layer in layers))
            self.lora = down, up[order]

    def forward(self, tokens: Tensor) -> Tensor:
        """Project `tokens` from (batch, length, in_features) to (batch, length, out_features)."""
        flat_tokens = tokens.flatten(0, 1)
        output = linear(flat_tokens, self.weight, self.bias)
        if self.lora:
            output.addmm_(linear(flat_tokens, self.lora[0]), self.lora[1].T)
        return output.unflatten(0, tokens.shape[:2])


def _modulate_tokens(tokens: Tensor, shift: Tensor, scale: Tensor) -> Tensor:
    """Apply adaptive layer norm to (batch, length, width); `shift` and `scale` are (width,)."""
    return layer_norm(tokens, scale.shape, 1 + scale, shift, _EPSILON)


def _apply_gelu(tokens: Tensor) -> Tensor:
    """Apply the tanh approximation of GELU to `tokens` in place."""
    return torch.ops.aten.gelu_(tokens, approximate="tanh")


class _QkvProjection(nn.Module):
    """Fused query, key and value projections, and any extra layer, with QK norm and RoPE."""

    def __init__(self, norms: tuple[Any, Any], *layers: Any) -> None:
        super().__init__()
        self.inner_dim = layers[0].out_features
        gains = torch.stack([norm.weight for norm in norms])
        # RoPE rotates adjacent feature pairs. Split into two halves of a head, they load faster.
        self.gains = rearrange(gains, "n (d pair) -> n 1 pair d", pair=2).contiguous()
        order = torch.arange(sum(layer.out_features for layer in layers))
        qk_order = order[: 2 * self.inner_dim].view(-1, gains.shape[1] // 2, 2)
        order[: 2 * self.inner_dim] = qk_order.mT.flatten()
        self.layer = _FusedLinear(*layers, order=order)

    def forward(self, tokens: Tensor, rotation: Tensor) -> tuple[list[Tensor], Tensor]:
        """Return [query, key, value] and the extra layer's output, (batch, length, features).

        `tokens` has shape (batch, length, width), `rotation` (length, 2, 1, 1, 2, head_dim / 2),
        and each of query, key and value (batch, length, heads, head_dim).
        """
        projected, extra_output = self.layer(tokens).tensor_split([3 * self.inner_dim], dim=2)
        heads = projected.unflatten(2, (3, -1, 2 * self.gains.shape[-1]))
        normalized = rms_norm(heads[:, :, :2], heads.shape[-1:], eps=_EPSILON)
        pairs = normalized.unflatten(4, (2, -1)) * self.gains
        cosine, sine = rotation.unbind(1)
        rotated = (pairs * cosine).addcmul_(pairs.flip(4), sine).flatten(4).to(heads.dtype)
        return [*rotated.unbind(2), heads[:, :, 2]], extra_output


def _compute_attention(*heads: Tensor) -> Tensor:
    """Attend over query, key and value, each of shape (batch, length, heads, head_dim).

    The result has shape (batch, length, width).
    """
    query, key, value = (x.transpose(1, 2) for x in heads)
    return scaled_dot_product_attention(query, key, value).transpose(1, 2).flatten(2)


class _BlockStream(nn.Module):
    """The text stream or the image stream of a double block."""

    def __init__(self, projection: _QkvProjection, out: Any, mlp: Any) -> None:
        super().__init__()
        self.qkv = projection
        self.out = _FusedLinear(out)
        self.up = _FusedLinear(mlp.net[0].proj)
        self.down = _FusedLinear(mlp.net[2])

    def project_qkv(self, tokens: Tensor, modulation: Tensor, rotation: Tensor) -> list[Tensor]:
        """Return [query, key, value], each of shape (batch, length, heads, head_dim)."""
        return self.qkv(_modulate_tokens(tokens, *modulation[:2]), rotation)[0]

    def forward(self, tokens: Tensor, attended: Tensor, modulation: Tensor) -> Tensor:
        """Add the gated attention output and MLP output to `tokens`.

        `tokens` and `attended` have shape (batch, length, width), `modulation` (6, width).
        """
        gate, shift, scale, mlp_gate = modulation[2:]
        tokens = tokens.addcmul(self.out(attended), gate)
        hidden = _apply_gelu(self.up(_modulate_tokens(tokens, shift, scale)))
        return tokens.addcmul(self.down(hidden), mlp_gate)


class _DoubleBlock(nn.Module):
    def __init__(self, block: Any) -> None:
        super().__init__()
        attention = block.attn
        norms = attention.norm_added_q, attention.norm_added_k
        projection = _QkvProjection(
            norms, attention.add_q_proj, attention.add_k_proj, attention.add_v_proj
        )
        self.text = _BlockStream(projection, attention.to_add_out, block.ff_context)
        projection = _QkvProjection(
            (attention.norm_q, attention.norm_k), attention.to_q, attention.to_k, attention.to_v
        )
        self.image = _BlockStream(projection, attention.to_out[0], block.ff)

    def forward(
        self, text: Tensor, image: Tensor, modulation: Tensor, rotation: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Update `text` and `image`, each (batch, length, width); `modulation` is (12, width)."""
        text_length = text.shape[1]
        text_modulation, image_modulation = modulation.chunk(2)
        qkv_pairs = zip(
            self.text.project_qkv(text, text_modulation, rotation[:text_length]),
            self.image.project_qkv(image, image_modulation, rotation[text_length:]),
            strict=True,
        )
        attended = _compute_attention(*(torch.cat(parts, dim=1) for parts in qkv_pairs))
        return (
            self.text(text, attended[:, :text_length], text_modulation),
            self.image(image, attended[:, text_length:], image_modulation),
        )


class _SingleBlock(nn.Module):
    def __init__(self, block: Any) -> None:
        super().__init__()
        attention = block.attn
        self.qkv = _QkvProjection(
            (attention.norm_q, attention.norm_k),
            attention.to_q,
            attention.to_k,
            attention.to_v,
            block.proj_mlp,
        )
        self.out = _FusedLinear(block.proj_out)

    def forward(self, tokens: Tensor, modulation: Tensor, rotation: Tensor) -> Tensor:
        """Update `tokens`, shape (batch, length, width); `modulation` has shape (3, width)."""
        shift, scale, gate = modulation
        heads, hidden = self.qkv(_modulate_tokens(tokens, shift, scale), rotation)
        features = torch.cat([_compute_attention(*heads), _apply_gelu(hidden)], dim=2)
        return tokens.addcmul(self.out(features), gate)


def _pop_blocks(blocks: nn.ModuleList) -> Iterator[nn.Module]:
    """Remove and yield `blocks` one at a time, so that the model is never in memory twice."""
    while blocks:
        yield blocks.pop(0)


class FusedFluxTransformer(nn.Module):
    """FLUX specialized to fixed `timesteps`, `guidance`, `pooled` text and RoPE `positions`.

    `timesteps` has shape (timesteps,), `pooled` (1, pooled_width), and `positions`
    (text_tokens + image_tokens, 3). The constructor removes the blocks from `transformer`.
    """

    @torch.no_grad()
    def __init__(
        self,
        transformer: FluxTransformer2DModel,
        timesteps: Tensor,
        guidance: float | None,
        pooled: Tensor,
        positions: Tensor,
    ) -> None:
        super().__init__()
        self.timesteps = timesteps.to(transformer.device)
        self.modulations, self.row_counts = _compute_modulation_table(
            transformer, self.timesteps, guidance, pooled
        )
        cosine, sine = (x[:, ::2] for x in transformer.pos_embed(positions))
        factors = torch.stack([cosine, cosine, -sine, sine], dim=1)
        self.rotation = rearrange(factors, "token (n pair) d -> token n 1 1 pair d", pair=2)
        self.image_embedder = _FusedLinear(transformer.x_embedder)
        self.text_embedder = _FusedLinear(transformer.context_embedder)
        doubles = transformer.transformer_blocks
        singles = transformer.single_transformer_blocks
        self.doubles = nn.ModuleList(map(_DoubleBlock, _pop_blocks(doubles)))
        self.singles = nn.ModuleList(map(_SingleBlock, _pop_blocks(singles)))
        self.out = _FusedLinear(transformer.proj_out)

    def forward(self, image: Tensor, text: Tensor, t: Tensor) -> Tensor:
        """Return the velocity, shape (batch, image_tokens, out_channels).

        `image` has shape (batch, image_tokens, in_channels), and `text` (batch, text_tokens,
        text_width). All values of `t`, shape (batch,), must equal the same one of `timesteps`.
        """
        step = (self.timesteps - t[0]).abs().argmin(keepdim=True)
        modulations = iter(self.modulations.index_select(0, step)[0].split(self.row_counts))
        image = self.image_embedder(image)
        text = self.text_embedder(text)
        for block in self.doubles:
            text, image = block(text, image, next(modulations), self.rotation)
        tokens = torch.cat([text, image], dim=1)
        for block in self.singles:
            tokens = block(tokens, next(modulations), self.rotation)
        scale, shift = next(modulations)
        return self.out(_modulate_tokens(tokens[:, text.shape[1] :], shift, scale))


def _compute_modulation_table(
    transformer: FluxTransformer2DModel, timesteps: Tensor, guidance: float | None, pooled: Tensor
) -> tuple[Tensor, list[int]]:
    """Return all modulation vectors, shape (timesteps, rows, width), and each block's row count.

    The last count is that of the output norm. The table replaces a quarter of FLUX's weights.
    """
    scaled = timesteps.to(transformer.dtype) * 1000
    guidance_inputs = [] if guidance is None else [torch.full_like(scaled, guidance) * 1000]
    pooled = pooled.to(scaled).expand(len(timesteps), -1)
    embedding = silu(transformer.time_text_embed(scaled, *guidance_inputs, pooled))
    norms = [[block.norm1_context, block.norm1] for block in transformer.transformer_blocks]
    norms += [[block.norm] for block in transformer.single_transformer_blocks]
    norms += [[transformer.norm_out]]
    tables = [
        torch.cat([norm.linear(embedding) for norm in block_norms], dim=1) for block_norms in norms
    ]
    inner_dim = embedding.shape[1]
    row_counts = [table.shape[1] // inner_dim for table in tables]
    return torch.cat(tables, dim=1).unflatten(1, (-1, inner_dim)), row_counts
