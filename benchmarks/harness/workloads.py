"""What figures are taken on: real logits, four ways to sample them, and whole steps."""

import heapq
from pathlib import Path
from typing import Any

import numpy as np

Models = dict[str, np.ndarray]

MODES: dict[str, dict[str, Any]] = {
    "top_k_p": {"temperature": 0.8, "top_k": 50, "top_p": 0.9},
    "top_p": {"top_p": 0.95},
    "min_p": {"min_p": 0.05},
    "plain": {},
}
GRID_ROWS = (1, 16, 128, 1024)
GRID_DTYPES = ("bfloat16", "float32")

# The whole steps of servers and trainers, at the vocabulary of Qwen's models.
QWEN_VOCAB = 151_936
QWEN_VOCAB_WITHOUT_PADDING = 151_665
STEP_ROWS = (16, 128, 1024)
STEP_BATCHES = 4
ROLLOUTS: dict[str, dict[str, Any]] = {"rollout": {}, "rollout_p": {"top_p": 0.95}}
SCORED_ROWS = 8192
TOP_LOGPROBS = 5
DRAFTED = 4
DRAFT_NOISE = 0.5  # the deviation of a draft model's logits from the target's
DRAFTS: dict[str, dict[str, Any]] = {
    "draft": {},
    "draft_k_p": MODES["top_k_p"],
    "draft_block": {"method": "block"},
}
TREES, TREE_NODES, TREE_DEPTH, TREE_CHILDREN = 16, 64, 6, 10

# A trainer's rows, their width, and the vocabulary.
LOSS_SHAPE = (16_384, 2048, QWEN_VOCAB)
CPU_LOSS_SHAPE = (4096, 128, 16_384)


def load(folder: Path) -> Models:
    """Each `name.npy` holds some rows of one model."""
    models = {path.stem: np.load(path).astype(np.float32) for path in sorted(folder.glob("*.npy"))}
    if "xlm-roberta" in models:
        # It stands for today's large vocabularies, which are multiples of 128. Peers rely on that.
        models["xlm-roberta"] = models["xlm-roberta"][:, :249_984]
    return models


def qwen_sized(models: Models) -> Models:
    """The widest model's rows, cut or repeated to QWEN_VOCAB."""
    name = max(models, key=lambda name: models[name].shape[1])
    return {name: models[name].take(np.arange(QWEN_VOCAB), axis=1, mode="wrap")}


def rollout_logits(models: Models) -> Models:
    """Those, and rows with a much heavier tail."""
    normal = np.random.default_rng(0).standard_normal((12, QWEN_VOCAB), np.float32)
    return qwen_sized(models) | {"normal": 3 * normal}


def text_tokens(shape: int | tuple[int, ...], vocab: int, seed: int = 0) -> np.ndarray:
    """Tokens whose frequency falls with their index, as a text's do."""
    return (vocab ** np.random.default_rng(seed).random(shape)).astype(np.int32) - 1


def rotation(available: int, rows: int) -> np.ndarray:
    """Row numbers for several batches, taken in turn so that no one row sets the time."""
    batches = 16 if rows <= 16 else 4 if rows <= 128 else 2
    return np.add.outer(np.arange(batches) * (rows + 1), np.arange(rows)) % available


def awkward(real: np.ndarray) -> Models:
    """Rows that defeat pruning. The rounded ones tie by the thousand."""
    random = np.random.default_rng(0)
    noise = random.standard_normal((4, real.shape[1]), np.float32)
    return {
        "shuffled": random.permutation(real, axis=1),
        "rounded": real.round(),
        "flat": 0.1 * noise,
        "ascending": np.sort(3 * noise),
        "equal": np.ones_like(noise),
    }


def mixed_settings(rows: int) -> dict[str, np.ndarray]:
    """A server's batch. Its rows are greedy and then of each mode, in turn."""
    off = {"temperature": 1.0, "top_k": QWEN_VOCAB, "top_p": 1.0, "min_p": 0.0}
    turns = [off | mode for mode in ({"temperature": 0.0}, *MODES.values())]
    return {
        name: np.resize([turn[name] for turn in turns], rows).astype(
            np.int32 if name == "top_k" else np.float32
        )
        for name in off
    }


def biases(rows: int) -> tuple[np.ndarray, np.ndarray]:
    """Sixteen tokens a row, and what to add to their logits."""
    tokens = np.add.outer(np.arange(rows), 997 * np.arange(16)).astype(np.int32)
    return tokens, np.random.default_rng(2).normal(0, 3, tokens.shape).astype(np.float32)


def penalties(rows: int) -> dict[str, np.ndarray]:
    """The arguments of a `Penalties`, halfway through a long answer."""
    amounts = {"repetition": 1.1, "presence": 0.5, "frequency": 0.1}
    return {name: np.full(rows, amount, np.float32) for name, amount in amounts.items()} | {
        "prompt_tokens": text_tokens((rows, 1024), QWEN_VOCAB, seed=0),
        "output_tokens": text_tokens((rows, 1024), QWEN_VOCAB, seed=1),
    }


def drafts(real: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """A target's logits, drafted tokens, and the logits of a draft model that is near the target.

    There is a sequence for each row of `real`. A larger batch repeats them.
    """
    random = np.random.default_rng(3)
    target = real[np.arange(len(real) * (DRAFTED + 1)).reshape(len(real), -1) % len(real)]
    shape = DRAFTED, real.shape[1]
    draft = target[:, :DRAFTED] + DRAFT_NOISE * random.standard_normal(shape, np.float32)
    tokens = (draft + random.gumbel(size=shape).astype(np.float32)).argmax(-1)
    return target, tokens.astype(np.int32), draft


def trees(real: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For each node of each tree: the row of `real` that is its target, its token and its parent.

    As in EAGLE-2, a tree holds the paths that its draft model finds likeliest.
    """
    random = np.random.default_rng(4)
    draft = real + DRAFT_NOISE * random.standard_normal(real.shape, np.float32)
    draft /= MODES["top_k_p"]["temperature"]
    costs = np.logaddexp.reduce(draft.astype(np.float64), -1, keepdims=True) - draft
    children = costs.argsort(-1)[:, :TREE_CHILDREN]
    rows = random.integers(len(real), size=(count, TREE_NODES), dtype=np.int32)
    tokens, parents = np.zeros_like(rows), np.zeros_like(rows)
    for tree in range(count):
        offered = [(0.0, 0, 0, -1)]
        for node, row in enumerate(rows[tree]):
            cost, depth, tokens[tree, node], parents[tree, node] = heapq.heappop(offered)
            for token in children[row] if depth < TREE_DEPTH else ():
                heapq.heappush(offered, (cost + costs[row, token], depth + 1, token, node))
    return rows, tokens, parents


def half_padded(rows: int) -> np.ndarray:
    """The mask of 16 sequences, whose lengths range evenly from almost nothing to almost full."""
    length = rows // 16
    return (np.arange(length) < (np.arange(16)[:, None] + 0.5) * length / 16).ravel()
