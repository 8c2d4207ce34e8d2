"""Reads a generation config, as people have it, into the settings that decide a draw."""

import math
import numbers
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from .._common import check_settings

Tokens = tuple[int, ...]


class Settings(NamedTuple):
    """Each default is off. The filters keep theirs when the draw is greedy."""

    biases: tuple[tuple[Tokens, float], ...] = ()  # Each is for its sequence's last token.
    repetition_penalty: float = 1.0
    no_repeat_ngram_size: int = 0
    begin_suppress_tokens: Tokens = ()
    eos_tokens: Tokens = ()
    min_length: int = 0
    min_new_tokens: int = 0
    temperature: float = 1.0
    top_h: float | None = None
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    typical_p: float = 1.0
    epsilon_cutoff: float = 0.0
    eta_cutoff: float = 0.0


_IN_THE_LOOP = "Force that token in your loop"
_ON_THE_LOGITS = "Apply it to the logits yourself"
_NO_SEARCH = "This class only samples"

# The fields that change transformers' draw and are not honoured: what is off, and what to do.
_REFUSED = {
    "num_beams": (1, "For a beam search, see docs/recipes.md"),
    "guidance_scale": (1, "For classifier-free guidance, see docs/recipes.md"),
    "watermarking_config": (None, "For another kind of watermark, see docs/recipes.md"),
    "forced_bos_token_id": (None, _IN_THE_LOOP),
    "forced_eos_token_id": (None, _IN_THE_LOOP),
    "force_bos_token_to_be_generated": (False, _IN_THE_LOOP),
    "encoder_repetition_penalty": (1, _ON_THE_LOGITS),
    "encoder_no_repeat_ngram_size": (0, _ON_THE_LOGITS),
    "exponential_decay_length_penalty": (None, _ON_THE_LOGITS),
    "remove_invalid_values": (False, _ON_THE_LOGITS),
    "return_timestamps": (False, _ON_THE_LOGITS),
    "dola_layers": (None, _ON_THE_LOGITS),
    "token_healing": (False, "Heal the prompt yourself"),
    "assistant_ensemble_weight": (None, "For exact speculation, see jax_sample.verify_draft"),
    "penalty_alpha": (0, _NO_SEARCH),
    "constraints": (None, _NO_SEARCH),
    "force_words_ids": (None, _NO_SEARCH),
}

# A config may hold any other field too. An override must be known, as `generate`'s must.
_KNOWN = {*Settings._fields, *_REFUSED} - {"biases", "eos_tokens"} | set(
    """
    do_sample sequence_bias bad_words_ids suppress_tokens eos_token_id
    bos_token_id pad_token_id decoder_start_token_id forced_decoder_ids max_length max_new_tokens
    max_time stop_strings num_return_sequences early_stopping length_penalty num_beam_groups
    diversity_penalty low_memory renormalize_logits use_cache cache_implementation cache_config
    max_cache_len prefill_chunk_size compile_config disable_compile continuous_batching_config
    output_attentions output_hidden_states output_scores output_logits return_dict_in_generate
    use_mtp speculation_type is_assistant num_assistant_tokens num_assistant_tokens_schedule
    assistant_confidence_threshold assistant_early_exit assistant_lookbehind target_lookbehind
    prompt_lookup_num_tokens max_matching_ngram_size transformers_version _from_model_config
    """.split()  # noqa: SIM905
)


def read(config: Any, overrides: Mapping[str, Any]) -> Settings:
    fields = _merged(config, overrides)

    def get(name: str, convert: Callable[[Any], Any], wanted: str, off: Any) -> Any:
        try:
            return convert(fields[name]) if name in fields else off
        except (TypeError, ValueError, OverflowError):
            raise ValueError(f"{name} is {fields[name]!r:.60}; it must be {wanted}") from None

    def number(name: str, wanted: str = "", holds: Callable[[float], bool] | None = None) -> Any:
        off = Settings._field_defaults[name]
        return get(name, lambda x: _number(x, holds), f"a number {wanted}".strip(), off)

    def count(name: str) -> int:
        return min(max(get(name, _whole, "a whole number", 0), 0), 2**31 - 1)

    def tokens(name: str) -> Tokens:
        return get(name, _tokens, "a token or a list of tokens", ())

    do_sample = get("do_sample", _boolean, "true or false", False)
    if do_sample or count("top_k") <= 1:
        fields.pop("penalty_alpha", None)  # Then transformers starts no contrastive search.
    for name, (off, remedy) in _REFUSED.items():
        if name in fields and fields[name] != off:
            raise ValueError(
                f"{name} is {fields[name]!r:.60}, which changes the draw in a way that Sampler "
                f"does not offer. {remedy}. To go on without it, pass {name}={off}"
            )

    eos = tokens("eos_token_id")
    bad_words = get("bad_words_ids", lambda x: [*map(_sequence, x)], "lists of tokens", [])
    # transformers never takes the end of the text for a bad word.
    bans = [word for word in bad_words if len(word) > 1 or word[0] not in eos]
    bans += [(token,) for token in tokens("suppress_tokens")]
    biases = get("sequence_bias", _biases, "pairs of a list of tokens and a number", {})
    settings = Settings(
        biases=tuple((biases | dict.fromkeys(bans, -math.inf)).items()),
        repetition_penalty=number("repetition_penalty", "above 0", lambda x: 0 < x < math.inf),
        no_repeat_ngram_size=count("no_repeat_ngram_size"),
        begin_suppress_tokens=tokens("begin_suppress_tokens"),
        eos_tokens=eos,
        # Even a min_new_tokens of 0 takes the place of min_length.
        min_length=0 if "min_new_tokens" in fields else count("min_length"),
        min_new_tokens=count("min_new_tokens"),
    )
    if not do_sample or number("temperature") == 0:
        return settings._replace(temperature=0.0)

    usual = {name: number(name) for name in ("temperature", "top_p", "min_p")}
    check_settings(**usual)
    cutoffs = {name: number(name) for name in ("epsilon_cutoff", "eta_cutoff")}
    return settings._replace(
        top_h=number("top_h", "above 0 and at most 1", lambda x: 0 < x <= 1),
        top_k=count("top_k"),
        typical_p=number("typical_p", "above 0", lambda x: x > 0),
        **usual,
        **{name: cutoff for name, cutoff in cutoffs.items() if 0 < cutoff < 1},
    )


def _merged(config: Any, overrides: Mapping[str, Any]) -> dict[str, Any]:
    """The fields that are set. top_k is the only one whose default is not off."""
    given = config.to_dict() if hasattr(config, "to_dict") else {} if config is None else config
    if not isinstance(given, Mapping):
        raise TypeError(
            f"config is {config!r:.60}; it must be a GenerationConfig, or the dict that json.load "
            "reads from a generation_config.json"
        )
    if unknown := sorted(overrides.keys() - _KNOWN - given.keys()):
        raise TypeError(f"{unknown[0]} is not a field of transformers' GenerationConfig")

    def without_nulls(fields: Mapping[str, Any]) -> dict[str, Any]:
        return {name: value for name, value in fields.items() if value is not None}

    return without_nulls({"top_k": 50, **without_nulls(given), **overrides})


# Each of these raises TypeError or ValueError, for which `read` has the words.


def _boolean(value: Any) -> bool:
    return bool((False, True).index(value))


def _number(value: Any, holds: Callable[[float], bool] | None = None) -> float:
    value = value.item() if hasattr(value, "item") else value
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or math.isnan(value):
        raise TypeError
    if holds and not holds(float(value)):
        raise ValueError
    return float(value)


def _whole(value: Any) -> int:
    return int(_number(value, float.is_integer))


def _tokens(value: Any) -> Tokens:
    """transformers lets these lists hold numbers that are no token, such as Whisper's -1."""
    listed = value if isinstance(value, set | frozenset) or np.ndim(value) else [value]
    return tuple(token for token in map(_whole, listed) if 0 <= token < 2**31)


def _sequence(value: Any) -> Tokens:
    tokens = _tokens(value)
    if not 0 < len(tokens) == len(value):
        raise ValueError
    return tokens


def _biases(value: Any) -> dict[Tokens, float]:
    pairs = value.items() if isinstance(value, Mapping) else value
    return {_sequence(sequence): _number(amount) for sequence, amount in pairs}
