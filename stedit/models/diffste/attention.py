"""The two trainable encoders, and the cross-attention over both (the paper's Section 3.1)."""

import math
from typing import Any

import torch
from diffusers.models.attention import BasicTransformerBlock
from diffusers.models.attention_processor import Attention, AttnProcessor2_0
from torch import Tensor, nn

from stedit.config.model_schema import DiffSteConfig
from stedit.models.diffste.spec import FREQUENCY_COUNT


def compute_sinusoidal_embedding(position: Tensor) -> Tensor:
    """Embed each `position` in [0, 1], from shape (...) to (..., 2 * FREQUENCY_COUNT).

    The dot product of two embeddings depends only on the distance between their positions.
    """
    frequencies = torch.arange(1, FREQUENCY_COUNT + 1, device=position.device) ** 1.25
    angles = math.pi * position[..., None] * frequencies
    return torch.cat([angles.sin(), angles.cos()], dim=-1)


class TokenEncoder(nn.Module):
    """Token and position embeddings, followed by one transformer block."""

    def __init__(self, vocab_size: int, max_length: int, width: int, head_count: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(vocab_size, width)
        self.position_embedding = nn.Embedding(max_length, width)
        self.block = BasicTransformerBlock(width, head_count, width // head_count)
        self.norm = nn.LayerNorm(width)

    def forward(self, tokens: Tensor, extra_embedding: Tensor | int = 0) -> Tensor:
        """Encode (batch, length) token IDs to (batch, length, width).

        `extra_embedding` is added to the embeddings, and must broadcast to their shape.
        """
        positions = self.position_embedding(torch.arange(tokens.shape[1], device=tokens.device))
        return self.norm(self.block(self.embedding(tokens) + positions + extra_embedding))


class CharacterEncoder(nn.Module):
    """A `TokenEncoder` that also embeds each character's relative position and the text length."""

    def __init__(self, model: DiffSteConfig) -> None:
        super().__init__()
        vocab_size = len(model.alphabet) + 1
        width = model.character_width
        self.tokens = TokenEncoder(vocab_size, model.longest + 1, width, model.character_heads)
        self.place = nn.Linear(2 * FREQUENCY_COUNT + 1, width)

    def forward(self, characters: Tensor) -> Tensor:
        """Encode (batch, length) character IDs, padded with 0, to (batch, length, width)."""
        present = characters > 0
        char_fractions = present / present.sum(1, keepdim=True).clamp(min=1)
        centers = char_fractions.cumsum(1) - char_fractions / 2
        position_features = compute_sinusoidal_embedding(centers)
        features = torch.cat([position_features, 8 * char_fractions[..., None]], dim=2)
        masked_features = (features * present[..., None]).to(next(self.parameters()).dtype)
        return self.tokens(characters, self.place(masked_features))


class DualAttention(nn.Module):
    """Cross-attention averaged over the instruction and the characters.

    It is an attention processor, so the wrapped layer's weights keep their names.
    """

    def __init__(self, layer: Attention, model: DiffSteConfig) -> None:
        super().__init__()
        width = layer.query_dim
        head_count = model.character_heads
        self.characters = Attention(
            width, model.character_width, heads=head_count, dim_head=width // head_count
        )
        self._default_processor = AttnProcessor2_0()

    def forward(
        self,
        layer: Attention,
        hidden: Tensor,
        encoder_hidden_states: tuple[Tensor, Tensor],
        **unused: Any,
    ) -> Tensor:
        """Return the attention output for `hidden`, both of shape (batch, positions, width).

        `encoder_hidden_states` holds the instruction and character embeddings, each of shape
        (batch, length, encoder width).
        """
        instruction, characters = encoder_hidden_states
        instruction_output = self._default_processor(layer, hidden, instruction)
        character_output = self.characters(hidden, characters)
        return (instruction_output + character_output) / 2
