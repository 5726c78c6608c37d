"""Fields that clients send to OpenAI, vLLM, llama.cpp or Ollama, and what they mean here."""

from inkstream_server.api.bodies import Fields, NeutralValues

SYNONYMS = {
    "num_predict": "max_new_tokens",
    "n_predict": "max_new_tokens",
    "max_tokens": "max_new_tokens",
    "max_completion_tokens": "max_new_tokens",
    "min_tokens": "min_new_tokens",
    "repeat_penalty": "repetition_penalty",
    "rep_pen": "repetition_penalty",
    "stopping_strings": "stop",
    "sampler_seed": "seed",
    "guided_json": "json_schema",
    "guided_regex": "regex",
}

HARMLESS = (
    # Bookkeeping, and hints about speed.
    *("user", "metadata", "store", "safety_identifier", "service_tier", "request_id"),
    *("prediction", "prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"),
    "verbosity",  # for OpenAI's own models, and its Agents SDK always sends it
    *("api_type", "api_server", "guided_decoding_backend", "parallel_tool_calls"),
    # How another server would load the model.
    *("keep_alive", "num_ctx", "num_batch", "num_gpu", "num_thread", "use_mmap", "use_mlock"),
    *("truncation_length", "num_keep", "spaces_between_special_tokens", "speculative_ngram"),
    # Settings of samplers that `UNSUPPORTED` keeps switched off.
    *("mirostat_tau", "mirostat_eta", "xtc_threshold", "dynatemp_exponent", "smoothing_curve"),
    *("dry_base", "dry_allowed_length", "dry_penalty_last_n", "dry_sequence_breakers"),
    *("adaptive_decay", "length_penalty", "early_stopping"),
)

UNSUPPORTED: NeutralValues = {
    # OpenAI's. A route that has a field of the same name takes it instead.
    **dict.fromkeys(("audio", "moderation", "web_search_options", "reasoning_effort"), ()),
    **dict.fromkeys(("tools", "functions"), ([],)),
    **dict.fromkeys(("tool_choice", "function_call"), ("none", "auto")),
    "modalities": (["text"],),
    "suffix": ("",),
    # Samplers, each at the value that switches it off.
    **dict.fromkeys(("typical_p", "typical", "tfs", "tfs_z", "num_beams", "guidance_scale"), (1,)),
    **dict.fromkeys(("mirostat", "mirostat_mode", "top_a", "skew", "smoothing_factor"), (0,)),
    **dict.fromkeys(("dry_multiplier", "xtc_probability", "dynatemp_range"), (0,)),
    **dict.fromkeys(("nsigma", "top_n_sigma"), (0, -1)),
    **dict.fromkeys(("epsilon_cutoff", "eta_cutoff", "penalty_alpha", "min_length"), (0,)),
    **dict.fromkeys(("rep_pen_range", "repetition_penalty_range", "repetition_decay"), (0,)),
    **dict.fromkeys(("rep_pen_slope", "encoder_repetition_penalty"), (1,)),
    "temperature_last": (False,),
    "sampler_priority": (),
    "adaptive_target": (-1, -0.01),
    "min_keep": (0, 1),
    "repeat_last_n": (-1,),
    # Other ways to constrain an answer.
    **dict.fromkeys(("grammar", "grammar_string", "guided_grammar", "negative_prompt"), ("",)),
    **dict.fromkeys(
        ("guided_choice", "bad_words", "banned_strings", "custom_token_bans"), ([], "")
    ),
    # Switches, each in its usual position.
    **dict.fromkeys(("echo", "use_beam_search", "include_stop_str_in_output"), (False,)),
    **dict.fromkeys(("ban_eos_token", "dynamic_temperature", "return_token_ids"), (False,)),
    **dict.fromkeys(("include_reasoning", "add_bos_token", "do_sample", "cache_prompt"), (True,)),
    **dict.fromkeys(("max_tokens_second", "n_probs", "priority"), (0,)),
    **dict.fromkeys(("truncate_prompt_tokens", "prompt_logprobs", "think", "format"), ()),
    "extra_body": ({},),
}

_SAMPLER_ORDER = ["repetition_penalty", "temperature", "top_k", "top_p", "min_p"]


def idle_fields(body: Fields) -> set[str]:
    """Those that ask for nothing, where `UNSUPPORTED` cannot tell by the value alone."""
    penalty = body.get("repeat_penalty", body.get("repetition_penalty"))
    order = body.get("sampler_priority")
    ours = [name for name in order if name in _SAMPLER_ORDER] if isinstance(order, list) else []
    is_idle = {
        "logit_bias": body.get("logit_bias") == [],
        "reasoning_effort": body.get("reasoning_effort") == "auto",
        # SillyTavern sends its own range, in which 0 is the whole text, under this name too.
        "repeat_last_n": penalty in (None, 1) or body.get("rep_pen_range") == 0,
        "temperature_last": body.get("temperature") in (0, 1),
        "sampler_priority": bool(ours) and ours == sorted(ours, key=_SAMPLER_ORDER.index),
    }
    return {name for name, idle in is_idle.items() if idle}
