"""The top-level parameters that other servers have and we lack, sorted by the rule in `app.protocol.ignored`.

They are those of OpenAI, Anthropic, Cohere, vLLM, llama-server and text-embeddings-inference. A route that
has a field of the same name does what it asks, and these tables do not apply to it.
"""

from typing import Any

from app.protocol.fields import TEXT_ONLY
from app.protocol.objects import unsupported

# These concern billing, tracing, caching and speed.
NO_OP_KEYS = frozenset(
    {"user", "safety_identifier", "request_id", "session_id", "metadata", "client_metadata", "store"}
    | {"user_profile_id", "workspace_id", "billing_policy", "fallback_credit_token", "access_programs"}
    | {"service_tier", "speed", "storage_routing", "background_options", "server_timeout_minutes"}
    | {"prompt_cache_key", "prompt_cache_options", "prompt_cache_retention", "cache_control", "cache_prompt"}
    | {"id_slot", "n_cache_reuse", "backend_sampling", "guided_decoding_backend", "prediction"}
    | {"speculative.n_max", "speculative.n_min", "speculative.p_min", "stream_interval", "sse_ping_interval"}
    | {"stream_options", "cache_salt", "anthropic_version", "betas", "reasoning_control"}
    # These only tune a feature that is not there.
    | {"mirostat_tau", "mirostat_eta", "dynatemp_exponent", "xtc_threshold", "adaptive_decay", "dry_base"}
    | {"dry_allowed_length", "dry_penalty_last_n", "dry_sequence_breakers", "n_keep", "n_discard"}
    | {"parallel_tool_calls", "max_tool_calls", "mm_processor_kwargs", "media_io_kwargs", "return_mm_kwargs"}
    | {"routed_experts_prompt_start", "return_token_offsets", "spaces_between_special_tokens"}
)

GENERATION_HINTS: dict[str, list[Any]] = {
    "verbosity": ["medium"],
    "web_search_options": [],
    "container": [],
    "mcp_servers": [[]],
    "fallbacks": [[]],
    "context_management": [[]],
    "include": [[], ["reasoning.encrypted_content"]],  # reasoning is sent back as plain text
    "diagnostics": [],
    "image": [],
    "return_prompt_text": [False],
    "return_progress": [False],
    "timings_per_token": [False],
    "verbose": [False],
    "enable_response_messages": [False],
}

_ADAPTERS = unsupported("give the adapter's name as 'model'", lora=[[]], lora_request=[], lora_path=[])

# These would change a prompt's tokens.
PROMPT_DEMANDS = (
    _ADAPTERS
    | unsupported(
        "put the template in an adapter's folder, or render it and use /v1/completions",
        chat_template=[],
        generation_prompt=[""],
        add_special_tokens=[False],
    )
    | unsupported("put them in a message", documents=[[]])
    | unsupported(TEXT_ONLY, modalities=[["text"]], audio=[], image_data=[[]], images=[[]], prompt_embeds=[])
    | unsupported("send the whole conversation", thread=[], compaction=[], previous_input_messages=[[]])
    | unsupported("use 'previous_response_id' on /v1/responses", conversation=[], previous_response_id=[])
    | unsupported("use /v1/chat/completions", continue_final_message=[False], add_generation_prompt=[True])
    | unsupported("offer them as 'tools'", functions=[[]], function_call=["auto", "none"])
    | unsupported(inference_geo=["global"], parse_special=[True])
)

GENERATION_DEMANDS = (
    PROMPT_DEMANDS
    | unsupported(
        "sample with 'temperature', 'top_k', 'top_p' and 'min_p'",
        mirostat=[0],
        typical_p=[1],
        tfs_z=[1],
        top_n_sigma=[-1, 0],
        xtc_probability=[0],
        dynatemp_range=[0],
        adaptive_target=[-1],
        min_keep=[0, 1],
        samplers=[],
    )
    | unsupported("use 'repetition_penalty'", dry_multiplier=[0], repetition_detection=[])
    | unsupported(
        "ask for several choices with 'n'",
        best_of=[1],
        use_beam_search=[False],
        length_penalty=[1],
        early_stopping=[False],
    )
    | unsupported("use 'logit_bias' or 'bad_words'", logits_processors=[[]])
    | unsupported(
        "constrain the whole answer with 'response_format' or 'grammar', or offer 'tools'",
        structural_tag=[],
        grammar_lazy=[False],
        grammar_triggers=[[]],
        guided_whitespace_pattern=[],
        n_indent=[0],
    )
    | unsupported(
        "reasoning and tool calls are always parsed, in the format of the model's chat template",
        reasoning_format=["auto", "deepseek"],
        parse_tool_calls=[True],
        chat_format=[],
        chat_parser=[],
        thinking_forced_open=[False],
        reasoning_budget_start_tag=[],
        reasoning_budget_end_tag=[],
        reasoning_budget_end_tags=[[]],
        reasoning_budget_message=[""],
    )
    | unsupported("use 'skip_special_tokens'", preserved_tokens=[[]])
    | unsupported(
        "use 'logprobs' or 'return_token_ids' on /v1/chat/completions or /v1/completions",
        logprobs=[False],
        top_logprobs=[0],
        prompt_logprobs=[],
        n_probs=[0],
        post_sampling_probs=[False],
        logprob_token_ids=[[]],
        return_token_ids=[False],
        return_tokens=[False],
        return_tokens_as_token_ids=[False],
    )
    | unsupported("use /v1/chat/completions, or send several requests", n=[1], n_cmpl=[1])
    | unsupported("use /v1/completions", echo=[False])
    | unsupported("send the text itself, in this route's own field", prompt=[""], input=[], messages=[])
    | unsupported(
        "use 'prompt' and 'suffix' on /v1/completions",
        suffix=[""],
        input_prefix=[""],
        input_suffix=[""],
        input_extra=[[]],
    )
    | unsupported("use 'truncate_prompt_tokens'", truncate=[False], truncation=["disabled"])
    | unsupported("use 'max_tokens', or close the connection", t_max_predict_ms=[-1, 0])
    | unsupported("wait for the response or stream it", background=[False], resumption=[{"type": "disabled"}])
    | unsupported("check the texts with a classifier of your own", moderation=[])
    | unsupported(
        watermarking=[False],
        response_fields=[[]],
        vllm_xargs=[{}],
        kv_transfer_params=[{}],
        ec_transfer_params=[{}],
    )
)

# A text completion has no chat template to give these to.
CHAT_DEMANDS = unsupported(
    "use /v1/chat/completions",
    system=[""],
    system_prompt=[""],
    instructions=[""],
    tools=[[]],
    tool_choice=["auto", "none"],
    chat_template_kwargs=[{}],
    enable_thinking=[],
    thinking=[],
    reasoning=[],
    reasoning_effort=[],
    thinking_token_budget=[-1],
    thinking_budget_tokens=[-1],
    thinking_budget=[-1],
    reasoning_budget_tokens=[-1],
    include_reasoning=[True],
    output_config=[{}],
    output_format=[],
    text=[],
)

ENCODER_HINTS: dict[str, list[Any]] = {"priority": [0]}

ENCODER_DEMANDS = (
    _ADAPTERS
    | unsupported(TEXT_ONLY, image=[], images=[[]], image_data=[[]])
    | unsupported(
        "put it in the text, or name one of an embedder's prompts with 'prompt_name'",
        instruction=[""],
        prompt_name=[],
        messages=[],
        chat_template=[],
        chat_template_kwargs=[{}],
    )
    | unsupported(
        "vectors are float32, and /v1/embeddings has them in little-endian base64 too",
        encoding_format=["float"],
        embedding_types=[["float"]],
        embed_dtype=["float32"],
        endianness=["native", "little"],
    )
    | unsupported("use 'normalize'", embd_normalize=[2])
    | unsupported("only a reranker has scores to give as logits", raw_scores=[False], use_activation=[True])
    | unsupported("use 'truncate_prompt_tokens'", max_tokens_per_query=[0], max_tokens_per_doc=[0])
    | unsupported("send each part as a document", rank_fields=[["text"]], max_chunks_per_doc=[1])
    | unsupported(add_special_tokens=[True], relevant_spans=[], activation=[True], softmax=[True])
)
