"""vLLM's Triton kernels, in the order in which its server calls them."""

import inspect
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from vllm.v1.sample.ops.topk_topp_triton import apply_top_k_top_p_triton
from vllm.v1.worker.gpu.sample.gumbel import apply_temperature, gumbel_sample
from vllm.v1.worker.gpu.sample.logprob import compute_token_logprobs
from vllm.v1.worker.gpu.sample.min_p import apply_min_p
from vllm.v1.worker.gpu.sample.penalties import apply_penalties
from vllm.v1.worker.gpu.spec_decode.rejection_sampler_utils import rejection_sample

from harness import workloads
from peers.torch_timing import Step, on_gpu

# Before 0.36.0, the server tells the filter whether any row has a top-p and no top-k.
TAKES_HINT = "has_topp_only_rows" in inspect.signature(apply_top_k_top_p_triton).parameters


class Batch:
    """What the server keeps for each row. A setting that is not given is off in every row."""

    def __init__(self, rows: int, **settings: Any) -> None:
        self.given = set(settings)
        self.settings = {
            name: on_gpu(np.resize(value, rows), "int32" if name == "top_k" else "float32")
            for name, value in ({"temperature": 1.0} | settings).items()
        }
        self.requests = on_gpu(np.arange(rows), "int32")
        self.seeds, self.positions = self.requests.long(), on_gpu(np.zeros(rows), "int64")
        has_top_p_alone = bool(np.any(settings.get("top_k", np.inf) >= workloads.QWEN_VOCAB))
        self.hint = {"has_topp_only_rows": has_top_p_alone} if TAKES_HINT else {}

    def writable(self, logits: torch.Tensor) -> torch.Tensor:
        """The filters write to float32 logits."""
        return logits.to(torch.float32, copy=True) if self.given else logits

    def filtered(self, logits: torch.Tensor) -> torch.Tensor:
        if "temperature" in self.given:
            apply_temperature(logits, self.requests, self.settings["temperature"])
        if "min_p" in self.given:
            apply_min_p(logits, self.requests, self.settings["min_p"])
        if "top_p" not in self.given:
            return logits
        top_k, top_p = self.settings.get("top_k"), self.settings["top_p"]
        return apply_top_k_top_p_triton(logits, top_k, top_p, **self.hint)

    def draw(self, logits: torch.Tensor) -> torch.Tensor:
        return gumbel_sample(
            logits, self.requests, self.settings["temperature"], self.seeds, self.positions,
            apply_temperature=False, is_drafting=False,
        )  # fmt: skip


def sample(rows: int, **settings: Any) -> Step:
    batch = Batch(rows, **settings)
    return lambda logits: batch.draw(batch.filtered(batch.writable(logits)))


def rollout(rows: int, **settings: Any) -> Step:
    batch = Batch(rows, **settings)

    def step(logits: torch.Tensor) -> torch.Tensor:
        kept = batch.filtered(batch.writable(logits))
        return compute_token_logprobs(kept, batch.draw(kept)[:, None])

    return step


def log_prob(tokens: torch.Tensor) -> Step:
    return lambda logits: compute_token_logprobs(logits, tokens[:, None])


def serve_all(rows: int) -> Step:
    batch, penalties = Batch(rows, **workloads.mixed_settings(rows)), workloads.penalties(rows)
    bias_tokens, bias_values = map(on_gpu, workloads.biases(rows), ("int64", "float32"))
    amounts = [on_gpu(penalties[x], "float32") for x in ("repetition", "frequency", "presence")]
    # The server keeps a bit and a count for every token of every row, so these are not timed.
    prompt, output = (on_gpu(penalties[x], "int64") for x in ("prompt_tokens", "output_tokens"))
    zeros = batch.requests.new_zeros((rows, workloads.QWEN_VOCAB))
    prompt_bits = zeros.scatter(1, prompt, 1).view(rows, -1, 32) << on_gpu(np.arange(32), "int64")
    in_prompt = prompt_bits.sum(-1).int()
    counts = zeros.scatter_add(1, output, torch.ones_like(output, dtype=torch.int32))
    no_draft = torch.zeros_like(batch.requests)

    def step(raw: torch.Tensor) -> torch.Tensor:
        logits = batch.writable(raw).scatter_add_(1, bias_tokens, bias_values)
        apply_penalties(logits, batch.requests, no_draft, no_draft, *amounts, in_prompt, counts)
        tokens = batch.draw(batch.filtered(logits))
        first = torch.topk(raw, workloads.TOP_LOGPROBS).indices
        return compute_token_logprobs(raw, torch.cat([tokens[:, None], first], 1))

    return step


def verify_draft(
    tokens: torch.Tensor, draft: torch.Tensor, method: str = "token", **settings: Any
) -> Step:
    """A step on the target's logits, with the positions of all sequences along one axis."""
    sequences, positions = len(tokens), tokens.shape[1] + 1
    per_sequence = Batch(sequences, **settings)
    per_position = Batch(sequences * positions, **settings)
    number = per_position.requests
    arguments = (
        SimpleNamespace(values=draft, row_mapping=None),
        torch.nn.functional.pad(tokens, (1, 0)).flatten(),  # each position's input token
        on_gpu(np.arange(sequences + 1) * positions, "int32"),  # where each sequence starts
        number.long(),
        per_sequence.requests,
        number // positions,
        number % positions,
        per_sequence.settings["temperature"],
        per_sequence.seeds,
        tokens.shape[1],
    )

    def step(target: torch.Tensor) -> Any:
        kept = per_position.filtered(per_position.writable(target))
        return rejection_sample(
            kept,
            *arguments,
            use_block_verification=method == "block",
            skip_masked_vocab_blocks=bool(settings),
        )

    return step
