"""What figures are taken on: real logits, four ways to sample them, and a trainer's shapes."""

from pathlib import Path
from typing import Any

import numpy as np

MODES: dict[str, dict[str, Any]] = {
    "top_k_p": {"temperature": 0.8, "top_k": 50, "top_p": 0.9},
    "top_p": {"top_p": 0.95},
    "min_p": {"min_p": 0.05},
    "plain": {},
}
GPU_ROWS = (1, 16, 128, 1024)
GPU_DTYPES = ("bfloat16", "float32")

# Reinforcement learning, at the vocabulary of Qwen's models.
RL_VOCAB = 151_936
ROLLOUTS: dict[str, dict[str, Any]] = {"rollout": {}, "rollout_p": {"top_p": 0.95}}
GPU_ROLLOUT_ROWS = (16, 128, 1024)
ROLLOUT_BATCHES = 4
GPU_HIDDEN_SHAPE = (16_384, 2048)


def load(folder: Path) -> dict[str, np.ndarray]:
    """Each `name.npy` holds some rows of one model."""
    models = {path.stem: np.load(path).astype(np.float32) for path in sorted(folder.glob("*.npy"))}
    if "xlm-roberta" in models:
        # It stands for today's large vocabularies, which are multiples of 128. Peers rely on that.
        models["xlm-roberta"] = models["xlm-roberta"][:, :249_984]
    return models


def rl_logits(models: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """The widest model's rows, cut or repeated to RL_VOCAB, and rows with a much heavier tail."""
    name = max(models, key=lambda name: models[name].shape[1])
    real = models[name].take(np.arange(RL_VOCAB), axis=1, mode="wrap")
    return {name: real, "normal": 3 * np.random.default_rng(0).normal(size=real.shape)}


def text_tokens(rows: int) -> np.ndarray:
    """Tokens whose frequency falls with their index, as a text's do."""
    return np.exp(np.random.default_rng(0).uniform(0, np.log(RL_VOCAB), rows)).astype(np.int32) - 1


def rotation(available: int, rows: int) -> np.ndarray:
    """Row numbers for several batches, taken in turn so that no one row sets the time."""
    batches = 16 if rows <= 16 else 4 if rows <= 128 else 2
    return np.add.outer(np.arange(batches) * (rows + 1), np.arange(rows)) % available


def awkward(kind: str, vocab: int) -> np.ndarray:
    """Rows that defeat pruning."""
    noise = np.random.default_rng(0).normal(size=(4, vocab)).astype(np.float32)
    ascending = np.sort(3 * noise)
    rows = {"flat": 0.1 * noise, "ascending": ascending, "descending": ascending[:, ::-1]}
    return rows.get(kind, np.ones_like(noise))
