"""Runs one step of tunix's GRPOLearner on a random Qwen3, and prints the process's peak memory.

The defaults give Qwen3-0.6B's head, on two of its layers.
"""

import argparse
import dataclasses
import json
import resource
import sys

import jax
import numpy as np
import optax
from flax import nnx
from tunix.models.qwen3 import model as qwen3
from tunix.rl import rl_cluster
from tunix.rl.grpo import grpo_learner
from tunix.rl.rollout import base_rollout
from tunix.tests.test_common import MockVocab

from jax_sample.adapters import tunix as adapter

PROMPT_LENGTH, ROLLOUTS = 8, 4


def make_learner(config, tokens, chunk_size):
    words = MockVocab.DEFAULT_MAPPING
    others = {f"word{at}": at for at in range(len(words), config.vocab_size)}
    mesh = jax.sharding.Mesh(np.array(jax.devices()[:1]).reshape(1, 1), ("fsdp", "tp"))
    roles = rl_cluster.Role.ACTOR, rl_cluster.Role.REFERENCE, rl_cluster.Role.ROLLOUT
    cluster_config = rl_cluster.ClusterConfig(
        role_to_mesh=dict.fromkeys(roles, mesh),
        training_config=rl_cluster.RLTrainingConfig(
            actor_optimizer=optax.sgd(1.0),
            eval_every_n_steps=2,
            max_steps=1,
            compute_logps_chunk_size=chunk_size,
        ),
        # With no filter, both samplers draw the same text.
        rollout_config=base_rollout.RolloutConfig(
            max_tokens_to_generate=tokens,
            max_prompt_length=PROMPT_LENGTH,
            kv_cache_size=PROMPT_LENGTH + tokens,
            temperature=0.8,
            top_p=1.0,
        ),
    )
    actor, reference = (qwen3.Qwen3(config, rngs=nnx.Rngs(0)) for _ in range(2))
    cluster = rl_cluster.RLEngine(
        actor=actor,
        reference=reference,
        tokenizer=MockVocab(words | others),
        cluster_config=cluster_config,
    )

    def reward(completions, **_):
        return [float(text.count("7")) for text in completions]

    algorithm = grpo_learner.GRPOConfig(num_generations=ROLLOUTS, beta=0.04)
    return grpo_learner.GRPOLearner(cluster, algorithm, reward)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--install", action="store_true")
    parser.add_argument("--vocab", type=int, default=151_936)
    parser.add_argument("--width", type=int, default=1024)
    parser.add_argument("--layers", type=int, default=2)
    parser.add_argument("--tokens", type=int, default=512, help="in each rollout")
    parser.add_argument("--chunk-size", type=int, default=0, help="for tunix's own chunks")
    args = parser.parse_args()
    if args.install:
        adapter.install()
    sizes = {"vocab_size": args.vocab, "embed_dim": args.width, "num_layers": args.layers}
    config = dataclasses.replace(qwen3.ModelConfig.qwen3_0p6b(), **sizes)
    learner = make_learner(config, args.tokens, args.chunk_size)
    learner.train([{"prompts": np.array(["hello world"])}])
    change = np.array(learner.rl_engine.actor_trainer.model.final_norm.w[...]) - 1
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss  # macOS counts bytes, and Linux KiB.
    peak *= 1 if sys.platform == "darwin" else 1024
    print(json.dumps({"peak bytes": peak, "change of the last norm": change[:8].tolist()}))


if __name__ == "__main__":
    main()
