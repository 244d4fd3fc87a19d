"""Fields of OpenAI's API and of other servers' that would change a reply, and that we cannot honour."""

from collections.abc import Mapping

from omnihal.server.errors import ApiError

Neutral = Mapping[str, tuple[object, ...]]
"""For each field, the values that ask for nothing. Null and empty ones always do."""
UNSUPPORTED = "unsupported_parameter"

_OFF = """
    tools functions audio prediction store suffix
    web_search_options moderation images videos audios hidden_states return_hidden_states prompt_embeds
    top_a stop_regex bad_words allowed_token_ids logits_processors
    custom_logit_processor use_beam_search early_stopping mirostat repeat_last_n no_repeat_ngram_size
    include_stop_str_in_output no_stop_trim truncate_prompt_tokens continue_final_message documents
    chat_template chat_template_kwargs mm_processor_kwargs return_tokens_as_token_ids
    structural_tag ebnf
    lora_path lora priority extra_params max_new_tokens echo top_logprobs
    max_completion_tokens max_output_tokens min_new_tokens stop_sequences system prompt messages image
    image_data extra_body sampling_params sampling_params_list stage_params progress
    dry_multiplier xtc_probability dynatemp_range n_probs n_indent grammar_triggers post_sampling_probs
    return_tokens response_fields num_predict options format max_gen_len stop_sequence stop_strings
    suppress_tokens begin_suppress_tokens bad_words_ids sequence_bias max_length min_length penalty_alpha
    epsilon_cutoff eta_cutoff repetition_detection custom_params
"""

REQUEST: Neutral = {
    **dict.fromkeys(_OFF.split(), (0,)),
    **dict.fromkeys(("length_penalty", "typical_p", "typ_p", "tfs_z", "repeat_penalty", "best_of"), (1,)),
    **dict.fromkeys(("num_beams", "num_return_sequences"), (1,)),
    "add_generation_prompt": (True,),
    **dict.fromkeys(("tool_choice", "function_call"), ("none", "auto")),
    **dict.fromkeys(("top_n_sigma", "t_max_predict_ms"), (-1, 0)),
    **dict.fromkeys(("sampling_seed", "random_seed", "eos_token_id"), ()),
    **dict.fromkeys(("reasoning", "thinking", "thinking_token_budget"), ()),
    "modalities": (["text"],),
    "verbosity": ("medium",),
    **dict.fromkeys(("add_special_tokens", "do_sample", "enable_thinking", "reasoning_effort"), ()),
}
MESSAGE: Neutral = {
    **dict.fromkeys(("function_call", "audio", "refusal", "images"), ()),
    **dict.fromkeys(("prefix", "partial"), (False,)),  # They ask for the message to be continued.
}

_NOT_DRAWN = """
    mask mask_image markup reference_image negative_prompt system_prompt use_system_prompt lora lora_path
    lora_scale svg frame_count frame_duration_ms previous_request_id encrypted_edit_state store strength
    guidance_scale_2 flow_shift sigmas scheduler sampler_name layers resolution
"""
PICTURE: Neutral = {
    **dict.fromkeys(_NOT_DRAWN.split(), (False,)),
    "t_eps": (0.02,),
    "generator_device": ("cpu",),
    # A thought is greedy, and the noise follows the seed alone. 1 is what clients send for no choice.
    **dict.fromkeys(("temperature", "top_p"), (0, 1)),
    "min_p": (0,),
    "top_k": (-1, 0, 1),
    "repetition_penalty": (1,),
}

_NOT_SPOKEN = "min_p presence_penalty frequency_penalty logit_bias stop max_tokens lora lora_path extra_body"
SPEECH: Neutral = {**dict.fromkeys(_NOT_SPOKEN.split(), (0,)), "n": (1,)}

_NOT_HEARD = """
    include known_speaker_names known_speaker_references diarize word_timestamps hotwords use_beam_search
    top_k min_p presence_penalty frequency_penalty no_repeat_ngram_size max_completion_tokens
"""
TRANSCRIPTION: Neutral = {
    **dict.fromkeys(_NOT_HEARD.split(), (0,)),
    **dict.fromkeys(("n", "beam_size", "best_of", "top_p", "repetition_penalty", "length_penalty"), (1,)),
    **dict.fromkeys(("to_language", "task"), ()),
    "chunking_strategy": ("auto",),
}


def refuse_unsupported(given: Mapping[str, object] | None, neutral: Neutral, where: str = "") -> None:
    """`given` is what a body has beyond the fields that its route declares."""
    for name, value in (given or {}).items():
        if name in neutral and value not in (None, "", [], {}, *neutral[name]):
            message = f"{where}{name} is not supported here; leave it out"
            raise ApiError(400, message, param=where + name, code=UNSUPPORTED)
