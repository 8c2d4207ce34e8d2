"""The MaxText adapter in `MaxEngine`'s prefill and decoding steps, with a tiny model."""

import functools
import inspect
import os
from pathlib import Path

import jax
import numpy as np
import pytest
import scipy.special
import support
from documented import run_snippet

import jax_sample
from jax_sample.adapters import maxtext as adapter

os.environ["DECOUPLE_GCLOUD"] = "TRUE"  # MaxText then leaves Google Cloud's services alone.
maxengine = pytest.importorskip("maxtext.inference.maxengine.maxengine")
inference_utils, pyconfig = maxengine.inference_utils, maxengine.pyconfig
# Without its server, JetStream, the engine wraps its tokens in a stand-in that jit cannot return.
# The tests read them from the decoding state, so the stand-in may come back as None.
jax.tree_util.register_pytree_node(
    maxengine.engine_api.ResultTokens, lambda _: ((), None), lambda *_: None
)

CONFIG = {
    "skip_jax_distributed_system": True,
    "enable_checkpointing": False,
    "attention": "dot_product",
    "dtype": "float32",
    "scan_layers": False,
    "vocab_size": 64,
    "base_emb_dim": 32,
    "base_mlp_dim": 32,
    "base_num_decoder_layers": 1,
    "base_num_query_heads": 2,
    "base_num_kv_heads": 2,
    "head_dim": 16,
    "max_prefill_predict_length": 4,
    "max_target_length": 12,
    "log_config": False,
    "return_log_prob": True,
}
ROWS = 512
OWN = {name: getattr(inference_utils, name) for name in ("sampling", "log_prob_of_chosen_token")}


@pytest.fixture(scope="module", autouse=True)
def _maxtexts_keys():
    with jax.default_prng_impl("unsafe_rbg"):
        yield


@pytest.fixture(scope="module")
def engine_and_params():
    base = Path(pyconfig.__file__).with_name("base.yml")
    rows = {"per_device_batch_size": ROWS / jax.device_count()}
    engine = maxengine.MaxEngine(pyconfig.initialize(["", str(base)], **CONFIG, **rows))
    return engine, engine.load_params(rng=jax.random.PRNGKey(0))


@pytest.fixture
def install():
    yield lambda: run_snippet("MaxText")
    vars(inference_utils).update(OWN)
    jax.clear_caches()


@pytest.fixture
def decode(engine_and_params):
    """Yields each step's state. One row has a prompt, and the others start from nothing."""
    engine, params = engine_and_params

    def decode(steps, **settings):
        keys = jax.random.split(jax.random.PRNGKey(1), steps + 1)
        prompt = {"padded_tokens": np.int32([3, 14, 15, 0]), "true_length": 3}
        prefix, _ = engine.prefill(params=params, **prompt, rng=keys[0], **settings)
        state = engine.insert(prefix, engine.init_decode_state(), slot=0)
        for key in keys[1:]:
            state, _ = engine.generate(params, state, rng=key, **settings)
            yield {name: np.array(state[name][:, 0]) for name in ("tokens", "logits")}

    return decode


@pytest.mark.parametrize("name", OWN)
def test_the_signatures_are_maxtexts(name):
    def parameters(function):
        return [
            (x.name, x.kind, x.default) for x in inspect.signature(function).parameters.values()
        ]

    assert parameters(getattr(adapter, name)) == parameters(OWN[name])


def test_greedy_text_is_maxtexts(decode, install):
    expected = [state["tokens"][0] for state in decode(6, algorithm="greedy")]
    assert len(set(expected)) > 2
    install()
    assert [state["tokens"][0] for state in decode(6, algorithm="greedy")] == expected


@pytest.mark.parametrize("step", ["prefill", "prefill_multisampling", "prefill_concat", "generate"])
def test_installing_reaches_each_step_that_draws(step, engine_and_params, install, monkeypatch):
    engine, params = engine_and_params
    tokens, calls = np.int32([3, 14, 15, 0]), set()
    prompt = {"padded_tokens": tokens, "true_length": 3}
    arguments = {
        "prefill": prompt,
        "prefill_multisampling": prompt | {"num_samples": 2},
        "prefill_concat": {
            "padded_tokens": tokens,
            "decoder_positions": np.int32([0, 1, 0, 1]),
            "decoder_segment_ids": np.int32([1, 1, 2, 2]),
            "start_pos": np.int32([0, 2]),
            "true_lengths": np.int32([2, 2]),
            "num_prompts": 2,
        },
        "generate": {"decode_state": engine.init_decode_state()},
    }

    def watched(name, *given, **options):
        calls.add(name)
        return getattr(jax_sample, name)(*given, **options)

    for name in ("sample", "log_prob"):
        monkeypatch.setattr(adapter, name, functools.partial(watched, name))
    install()
    getattr(engine, step)(params=params, rng=jax.random.PRNGKey(0), **arguments[step])
    assert calls == {"sample", "log_prob"}


@pytest.mark.parametrize("algorithm", ["greedy", "weighted", "nucleus", "topk"])
def test_a_decoding_step_takes_no_more_memory_than_maxtexts(algorithm):
    """As the engine does, it casts the logits and also keeps them."""

    def scratch(module):
        def step(logits, key):
            logits = logits.astype("float32")
            tokens = module.sampling(logits, key, algorithm, 50, 0.9, 0.7)
            return logits, tokens, module.log_prob_of_chosen_token(logits, tokens)

        logits = jax.ShapeDtypeStruct((64, 1, 32768), "bfloat16")
        return support.scratch_bytes(step, logits, jax.random.PRNGKey(0))

    assert scratch(adapter) <= scratch(inference_utils)


def test_the_log_probabilities_are_maxtexts():
    logits, tokens = support.normal(3, 1, 50), np.int32([[0], [7], [49]])
    logits[0, 0, 5] = np.nan
    expected = inference_utils.log_prob_of_chosen_token(logits, tokens)
    support.assert_close(adapter.log_prob_of_chosen_token(logits, tokens), expected)


def test_the_distribution_in_the_engine(decode, install):
    install()
    settings = {"algorithm": "composite", "topk": 8, "nucleus_topp": 0.7, "temperature": 0.6}
    (state,) = decode(1, **settings)
    tokens, logits = state["tokens"][1:], state["logits"][1:]
    support.assert_close(logits, np.broadcast_to(logits[0], logits.shape))
    kept = jax_sample.filter_logits(
        logits[0], top_k=8, top_p=0.7, temperature=0.6, temperature_last=True
    )
    assert 1 < np.isfinite(kept).sum() < 8
    support.assert_distributed(tokens, scipy.special.softmax(kept))


@pytest.mark.parametrize("algorithm", ["weighted", "nucleus", "topk", "composite"])
def test_each_algorithm_has_maxtexts_distribution(algorithm):
    logits = np.tile(np.log(np.float32([0.05, 0.4, 0.1, 0.25, 0.2])), (20_000, 1, 1))
    settings = {"topk": 4, "nucleus_topp": 0.67, "temperature": 2.0}
    ours, theirs = (
        np.bincount(
            sampling(logits, jax.random.PRNGKey(0), algorithm, **settings)[:, 0], minlength=5
        )
        for sampling in (adapter.sampling, inference_utils.sampling)
    )
    np.testing.assert_array_equal(ours > 0, theirs > 0)
    np.testing.assert_allclose(ours, theirs, atol=400)  # four standard deviations
