"""BERT-base as a plain module. PyTorch takes half as long again over transformers' own."""

from torch import Tensor, nn

WIDTH, HEADS, LAYERS = 768, 12, 12


class Layer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.query, self.key, self.value, self.mix = (nn.Linear(WIDTH, WIDTH) for _ in range(4))
        self.feed_forward = nn.Sequential(
            nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH)
        )
        self.attention_norm, self.output_norm = (nn.LayerNorm(WIDTH, 1e-6) for _ in range(2))

    def attend(self, x: Tensor) -> Tensor:
        batch, tokens, _ = x.shape
        heads = (
            project(x).view(batch, tokens, HEADS, WIDTH // HEADS).transpose(1, 2)
            for project in (self.query, self.key, self.value)
        )
        attended = nn.functional.scaled_dot_product_attention(*heads)
        return self.mix(attended.transpose(1, 2).reshape(batch, tokens, WIDTH))

    def forward(self, x: Tensor) -> Tensor:
        x = self.attention_norm(x + self.attend(x))
        return self.output_norm(x + self.feed_forward(x))


class Bert(nn.Module):
    """With a head for two classes."""

    def __init__(self) -> None:
        super().__init__()
        self.words, self.positions = nn.Embedding(30522, WIDTH), nn.Embedding(512, WIDTH)
        self.norm, self.head = nn.LayerNorm(WIDTH, 1e-6), nn.Linear(WIDTH, 2)
        self.layers = nn.Sequential(*(Layer() for _ in range(LAYERS)))

    def forward(self, ids: Tensor) -> Tensor:
        x = self.norm(self.words(ids) + self.positions.weight[: ids.shape[1]])
        return self.head(self.layers(x)[:, 0])
