"""Everything in vLLM that the adapter relies on. To follow a new release, start here."""

from dspark_plugin.runtime import Hook

DOORS = (
    Hook("vllm.engine.arg_utils:EngineArgs", "speculative_config spec_method spec_model"),
    Hook(
        "vllm.engine.arg_utils:EngineArgs.create_speculative_config",
        wrapper="vllm_ext._entry:create_speculative_config",
    ),
    Hook("vllm.engine.arg_utils:EngineArgs.create_engine_config", wrapper="vllm_ext._entry:create_engine_config"),
    Hook("vllm.v1.worker.worker_base:WorkerBase.__init__", "vllm_config", "vllm_ext._entry:start_worker"),
    Hook(
        "vllm.v1.engine.core:EngineCore._initialize_kv_caches",
        "vllm_config",
        "vllm_ext._entry:initialize_kv_caches",
    ),
)

_CONFIG = "vllm.config.vllm:VllmConfig"
_MAMBA = "vllm.v1.attention.backends.mamba_attn:BaseMambaAttentionMetadataBuilder"
_SCHEDULER = "vllm.v1.core.sched.scheduler:Scheduler"
_GPU = "vllm.v1.worker.gpu"
_RUNNER = f"{_GPU}.model_runner:GPUModelRunner"
_ADAPTIVE = f"{_GPU}.spec_decode.adaptive_verification"
_MANAGER = f"{_ADAPTIVE}:AdaptiveVerificationManager"
_SPECULATOR = f"{_GPU}.spec_decode.dspark.speculator:DSparkSpeculator"
_DRAFTER = "vllm.model_executor.models.qwen3_dspark:Qwen3DSparkForCausalLM"
_VERIFIER = f"{_GPU}.spec_decode.rejection_sampler:RejectionSampler"
_GRAPHS = f"{_GPU}.cudagraph_utils"
_LOGGER = "vllm.v1.metrics.loggers:PrometheusStatLogger"

HOOKS = (
    # That the modules which no wrapper names can import what they use.
    Hook("vllm_ext._start:prepare", "core vllm_config"),
    Hook("vllm_ext._fallback:guard_worker", "worker"),
    # The configuration, which all parts read.
    Hook(
        "vllm.engine.arg_utils:EngineArgs",
        "attention_backend attention_config disable_hybrid_kv_cache_manager kv_transfer_config watermark_config",
    ),
    Hook(
        _CONFIG,
        "cache_config compilation_config kv_transfer_config model_config parallel_config scheduler_config "
        "speculative_config max_concurrent_batches num_speculative_tokens",
    ),
    Hook(
        "vllm.config.speculative:SpeculativeConfig",
        "method model num_speculative_tokens draft_model_config target_model_config target_parallel_config",
    ),
    Hook(
        "vllm.config.model:ModelConfig",
        "model revision dtype quantization architecture registry hf_config hf_text_config speculator_config_class "
        "is_moe attention_chunk_size get_sliding_window enable_sleep_mode",
    ),
    Hook(
        "vllm.config.parallel:ParallelConfig",
        "tensor_parallel_size pipeline_parallel_size data_parallel_size decode_context_parallel_size "
        "prefill_context_parallel_size use_ubatching enable_elastic_ep",
    ),
    Hook("vllm.config.cache:CacheConfig", "cache_dtype kv_cache_size_tokens num_gpu_blocks"),
    Hook("vllm.config.scheduler:SchedulerConfig", "async_scheduling max_num_batched_tokens"),
    Hook("vllm.config.compilation:CompilationConfig", "cudagraph_mode static_forward_context"),
    Hook("vllm.config.compilation:CUDAGraphMode.has_full_cudagraphs"),
    Hook("vllm.platforms.interface:Platform", "device_name is_cuda is_tpu is_out_of_tree"),
    # Checkpoints: every dialect and every head.
    Hook(
        f"{_GPU}.spec_decode.speculator_config:_resolve_checkpoint_config_class",
        "spec_config configured_cls",
        "vllm_ext._checkpoints:resolve_checkpoint",
    ),
    Hook("vllm.config.speculative:SpeculativeConfig", "update_arch_ custom_method revision"),
    Hook("vllm.transformers_utils.repo_utils:get_hf_file_to_dict", "file_name model revision"),
    Hook(f"{_SPECULATOR}._markov_step", "prev draft_hidden state"),
    Hook(f"{_SPECULATOR}._sample_sequential", "num_reqs head_hidden", "vllm_ext._models:sample_drafts"),
    Hook(f"{_SPECULATOR}._sample_sequential_sharded", "num_reqs head_hidden", "vllm_ext._models:sample_drafts"),
    Hook(f"{_DRAFTER}.load_weights", "weights", "vllm_ext._models:load_weights"),
    Hook(f"{_DRAFTER}.markov_embed", "token_ids"),
    Hook(f"{_DRAFTER}.markov_bias", "markov_embed"),
    Hook(f"{_DRAFTER}.apply_markov_bias_gathered", "markov_embed logits values index"),
    Hook(f"{_DRAFTER}.compute_confidence", "head_hidden markov_embed"),
    Hook("vllm.model_executor.models.qwen3_dspark:DSparkMarkovHead.bias", "markov_embed logits_processor"),
    Hook(
        f"{_GPU}.spec_decode.dspark.speculator:load_dspark_model",
        "target_model vllm_config",
        "vllm_ext._vocabulary:load_drafter",
    ),
    Hook(_DRAFTER, "model config draft_model_config lm_head logits_processor draft_id_to_target_id target_vocab_size"),
    Hook("vllm.model_executor.models.qwen3_dspark:Qwen3DSparkModel", "markov_head"),
    Hook("vllm.model_executor.models.qwen3_dspark:DSparkMarkovHead", "markov_w1 markov_w2"),
    Hook("vllm.model_executor.layers.logits_processor:LogitsProcessor", "org_vocab_size scale"),
    Hook(
        "vllm.model_executor.layers.vocab_parallel_embedding:ParallelLMHead", "embedding_dim quant_method weight_loader"
    ),
    Hook(_SPECULATOR, "model sample_indices use_confidence_head"),
    Hook("vllm_ext._models:Gemma4Drafter.__init__", "vllm_config prefix"),  # that its bases can be imported
    # The mode: ragged wherever vLLM allows it, or only lacks graphs.
    Hook(
        "vllm.config.speculative:SpeculativeConfig",
        "enable_adaptive_verification speculator_options use_local_argmax_reduction prefill_context_kv_only "
        "rejection_sample_method",
    ),
    Hook(f"{_CONFIG}._validate_adaptive_verification", wrapper="vllm_ext._modes:validate_without_graphs"),
    Hook("vllm.v1.attention.selector:AttentionSelectorConfig", "use_adaptive_verification"),
    Hook(
        "vllm.v1.attention.selector:_cached_get_attn_backend",
        "backend attn_selector_config",
        "vllm_ext._modes:select_attention",
    ),
    Hook(f"{_GPU}.attn_utils:get_query_lens_mismatch_unsupported_backend", "attn_groups checked_layer_names"),
    Hook(
        f"{_GPU}.model_runner:maybe_create_adaptive_verification_manager",
        "enable_adaptive_verification attn_groups req_states query_start_loc num_bonus_tokens "
        "max_total_logits vllm_config target_layer_names additional_attn_cg_support",
        "vllm_ext._modes:create_manager",
    ),
    Hook(f"{_GPU}.model_runner:resolve_adaptive_cudagraph_mode", "mode", "vllm_ext._modes:resolve_graph_mode"),
    # Graphs.
    Hook(f"{_CONFIG}._set_cudagraph_sizes", wrapper="vllm_ext._graphs:set_sizes"),
    Hook(
        "vllm.config.compilation:CompilationConfig",
        "cudagraph_capture_sizes decode_cudagraph_capture_request_sizes max_decode_cudagraph_capture_requests",
    ),
    Hook(f"{_GRAPHS}:decode_cudagraph_capture_shapes", "sizes query_lens max_tokens"),
    Hook(f"{_GRAPHS}:BatchExecutionDescriptor", "cg_mode uniform_token_count num_reqs num_tokens max_query_len"),
    Hook(
        f"{_RUNNER}.prepare_inputs",
        "scheduler_output batch_req_state batch_desc",
        "vllm_ext._graphs:fit_inputs_to_graph",
    ),
    Hook(f"{_GPU}.input_batch:InputBatch", "max_query_len"),
    Hook(
        f"{_GRAPHS}:CudaGraphManager",
        "graphs varlen_decode max_num_reqs needs_capture captured_token_counts "
        "_candidates _decode_descs _capture_descs",
    ),
    Hook(f"{_GRAPHS}:CudaGraphManager._init_candidates", wrapper="vllm_ext._graphs:choose_graphs"),
    Hook(f"{_GRAPHS}:ModelCudaGraphManager.run_fullgraph", "desc", "vllm_ext._graphs:note_replay"),
    Hook(_MAMBA, "vllm_config num_spec_tokens"),
    Hook(
        f"{_MAMBA}.build_for_cudagraph_capture", "common_attn_metadata", "vllm_ext._graphs:capture_mamba_at_any_length"
    ),
    Hook("vllm.v1.attention.backend:CommonAttentionMetadata", "max_query_len replace"),
    # Falling back to stock at start.
    Hook("vllm.v1.engine.core:EngineCore", "model_executor"),
    Hook("vllm.v1.worker.gpu_worker:Worker", "determine_available_memory compile_or_warm_up_model elastic_ep_executor"),
    Hook("vllm.distributed.elastic_ep.elastic_execute:ElasticEPScalingExecutor._release_cuda_graphs"),
    Hook(
        "vllm.v1.engine.core:finalize_extensible_kv_cache",
        "vllm_config kv_cache_config compilation_times | "
        "vllm_config kv_cache_configs scheduler_kv_cache_config compilation_times",  # vLLM 0.35's
    ),
    # The scheduler's process: plan before a step, observe after it.
    Hook("vllm.v1.engine.core:EngineCore.collective_rpc", "method"),
    Hook(
        "vllm.v1.request:Request", "num_tokens num_computed_tokens num_output_tokens is_finished use_structured_output"
    ),
    Hook(
        "vllm.v1.core.sched.output:SchedulerOutput",
        "num_scheduled_tokens total_num_scheduled_tokens scheduled_spec_decode_tokens num_spec_tokens_to_schedule "
        "scheduled_new_reqs",
    ),
    Hook("vllm.v1.outputs:ModelRunnerOutput", "req_ids sampled_token_ids"),
    Hook("vllm.v1.request:Request", "max_tokens sampling_params"),
    Hook("vllm.sampling_params:SamplingParams", "temperature extra_args"),
    Hook(_SCHEDULER, "max_num_active_reqs num_spec_tokens requests vllm_config"),
    Hook(f"{_SCHEDULER}.__init__", "vllm_config", "vllm_ext._scheduling:create"),
    Hook(f"{_SCHEDULER}.set_pause_state", "pause_state", "vllm_ext._scheduling:set_pause_state"),
    Hook(f"{_SCHEDULER}._update_after_schedule", "scheduler_output", "vllm_ext._scheduling:plan"),
    Hook(
        f"{_SCHEDULER}.update_from_output",
        "scheduler_output model_runner_output",
        "vllm_ext._scheduling:observe",
    ),
    Hook("vllm.v1.engine:EngineCoreOutputs", "outputs"),
    Hook("vllm.v1.engine:EngineCoreOutput", "request_id new_token_ids finish_reason"),
    Hook("vllm.sampling_params:SamplingParams", "eos_token_id stop_token_ids"),
    Hook("vllm.v1.spec_decode.metrics:SpecDecodingStats", "num_accepted_tokens num_accepted_tokens_per_pos"),
    # The workers: carry out the plan, and report.
    Hook(
        _RUNNER,
        "adaptive_verification speculator rejection_sampler cudagraph_manager main_stream output_copy_stream "
        "kv_connector eplb max_num_reqs max_num_tokens max_model_len vocab_size "
        "attn_groups kv_cache_config req_states use_pp",
    ),
    Hook(f"{_RUNNER}.load_model", wrapper="vllm_ext._worker:make_buffers"),
    Hook(f"{_RUNNER}.execute_model", "scheduler_output", "vllm_ext._worker:execute"),
    Hook(
        f"{_GPU}.model_runner:dispatch_cg_and_sync_dp",
        "cudagraph_manager num_reqs num_tokens",
        "vllm_ext._worker:agree_on_size",
    ),
    Hook(f"{_GPU}.dp_utils:DPSyncState", "num_tokens_across_dp"),
    Hook(f"{_RUNNER}.sample", "hidden_states input_batch", "vllm_ext._worker:sample"),
    Hook(f"{_RUNNER}.sample_tokens", "grammar_output", "vllm_ext._worker:sample_tokens"),
    Hook(f"{_GPU}.input_batch:InputBatch", "num_reqs req_ids idx_mapping cu_num_logits num_draft_tokens"),
    Hook(f"{_GPU}.async_utils:AsyncOutput", "model_runner_output copy_event"),
    Hook(f"{_GPU}.async_utils:stream", "to_stream from_stream"),
    Hook(_VERIFIER, "enable_adaptive_verification watermark_key"),
    Hook(_SPECULATOR, "enable_adaptive_verification use_acceptance_estimator draft_token_confidence_probs"),
    Hook(f"{_SPECULATOR}.load_model", "target_model", "vllm_ext._worker:load_drafter"),
    Hook(_MANAGER, "_batch_budget _confidence_probs _draft_survival _max_total_logits num_bonus_tokens"),
    Hook(
        f"{_MANAGER}.get_num_tokens",
        "scheduled_tokens scheduled_drafts slots | num_tokens_per_req draft_tokens",  # the second is vLLM 0.35's
    ),
    Hook(f"{_MANAGER}.record_confidences", "confidence_probs input_batch"),
    Hook(f"{_MANAGER}.add_request", "req_idx"),
    Hook(f"{_MANAGER}.batches_to_profile", "capture_sizes"),
    Hook(f"{_MANAGER}.set_initial_cost_curves", "samples"),
    Hook(
        f"{_ADAPTIVE}:assign_draft_token_budget",
        "confidence_probs idx_mapping capacities draft_budget survival",
    ),
    # Sparing the drafter work.
    Hook(
        f"{_SPECULATOR}.propose",
        "input_batch attn_metadata slot_mappings last_hidden_states aux_hidden_states num_sampled num_rejected",
        "vllm_ext._worker:propose",
    ),
    Hook(f"{_SPECULATOR}._store_hidden_states", "num_tokens last_hidden_states aux_hidden_states"),
    Hook(f"{_SPECULATOR}._precompute_context_kv", "start end"),
    Hook(
        _SPECULATOR,
        "context_positions _context_slot_mappings block_tables draft_tokens draft_attn_layer_names "
        "query_cudagraph_manager",
    ),
    Hook(f"{_GPU}.input_batch:InputBatch", "positions query_start_loc num_scheduled_tokens seq_lens_cpu_upper_bound"),
    Hook(f"{_GPU}.input_batch:InputBatch", "num_tokens idx_mapping_np"),
    Hook(f"{_GPU}.block_table:BlockTables", "input_block_tables"),
    Hook(_RUNNER, "batch_sharder draft_context"),
    Hook("vllm.v1.worker.gpu_worker:Worker", "model_runner synchronize_device sleep discard"),
    Hook("vllm.v1.kv_cache_interface:KVCacheConfig", "kv_cache_groups num_blocks"),
    Hook("vllm.v1.kv_cache_interface:KVCacheSpec", "page_size_bytes"),
    Hook("vllm.v1.kv_cache_interface:KVCacheGroup", "kv_cache_specs block_size"),
    # Copies.
    Hook(f"{_GPU}.model_runner:init_speculator", "vllm_config", "vllm_ext._copies:create_speculator"),
    Hook(
        f"{_GPU}.spec_decode.dflash.config:DFlashSpeculatorConfig.num_query_tokens",
        wrapper="vllm_ext._copies:query_tokens",
    ),
    Hook(
        f"{_CONFIG}.get_varlen_decode_cudagraph_token_sizes", "decode_query_len", "vllm_ext._copies:ragged_graph_sizes"
    ),
    Hook("vllm.config.compilation:CompilationConfig", "max_cudagraph_capture_size max_decode_cudagraph_capture_tokens"),
    Hook("vllm.config.model:ModelConfig", "is_hybrid is_attention_free use_mla"),
    Hook("vllm.config.speculative:SpeculativeConfig", "num_speculative_tokens_per_batch_size"),
    Hook(f"{_GPU}.states:RequestState", "all_token_ids total_len num_computed_tokens_np"),
    Hook(f"{_GPU}.spec_decode.draft_logits:DraftLogitsCache", "values"),
    Hook(
        f"{_GPU}.warmup:_warmup_kernels",
        "model_runner worker_execute_model worker_sample_tokens greedy",
        "vllm_ext._narrowing:warm_up",
    ),
    Hook(f"{_GPU}.spec_decode.rejection_sampler:get_max_chunk_logits", "vocab_size"),
    Hook(f"{_SCHEDULER}.get_grammar_bitmask", "scheduler_output", "vllm_ext._narrowing:make_masks"),
    Hook("vllm.v1.core.sched.output:GrammarOutput", "structured_output_request_ids grammar_bitmask"),
    Hook(f"{_GPU}.structured_outputs:StructuredOutputsWorker", "mask_stride"),
    Hook(
        f"{_GPU}.structured_outputs:StructuredOutputsWorker.apply_grammar_bitmask",
        "logits input_batch grammar_req_ids grammar_bitmask",
        "vllm_ext._narrowing:apply_masks",
    ),
    # Sampled traffic.
    Hook("vllm.config.speculative:SpeculativeConfig", "draft_sample_method"),
    Hook(_SPECULATOR, "use_draft_logits _d2t_scatter_index _draft_scatter_buf _fuse_markov_bias"),
    # Seeds.
    Hook(f"{_VERIFIER}.__init__", "sampler spec_config", "vllm_ext._seeds:create_sampler"),
    Hook(
        f"{_VERIFIER}._verify",
        "logits draft_logits draft_sampled pos cu_num_logits idx_mapping idx_mapping_np",
        "vllm_ext._seeds:verify",
    ),
    Hook(
        f"{_GPU}.spec_decode.rejection_sampler:rejection_sample",
        "target_logits draft_logits_cache draft_sampled cu_num_logits pos idx_mapping expanded_idx_mapping "
        "expanded_local_pos temperature seed num_speculative_steps",
    ),
    Hook(_VERIFIER, "sampler"),
    Hook(f"{_GPU}.sample.sampler:Sampler", "sampling_states"),
    Hook(f"{_GPU}.sample.states:SamplingStates", "seeds_set any_explicit_seed temperature"),
    Hook(
        f"{_GPU}.sample.gumbel:gumbel_sample",
        "logits expanded_idx_mapping temperature seed pos apply_temperature is_drafting",
    ),
    Hook(f"{_GPU}.sample.gumbel:_DRAFT_NOISE_SALT.__index__"),
    Hook(_SPECULATOR, "seeds draft_logits draft_watermarker"),
    Hook(
        f"{_SPECULATOR}.prepare_propose", "input_batch num_sampled num_rejected sampler", "vllm_ext._seeds:note_seeds"
    ),
    Hook(f"{_SPECULATOR}._sample_logits", "logits idx_map sample_pos step", "vllm_ext._seeds:draft_slot"),
    # Checking and timing steps at start.
    Hook("vllm.v1.request:Request.__init__", "request_id prompt_token_ids sampling_params pooling_params"),
    Hook("vllm.v1.request:Request.append_output_token_ids", "token_ids"),
    Hook("vllm.v1.core.sched.output:NewRequestData.from_request", "request block_ids prefill_token_ids"),
    Hook("vllm.config.model:ModelConfig.get_total_num_hidden_layers"),
    Hook("vllm.distributed.parallel_state:GroupCoordinator", "is_last_rank world_size broadcast_object"),
    Hook(_RUNNER, "model num_speculative_steps kv_block_zeroer"),
    Hook(f"{_GPU}.states:RequestState", "draft_tokens req_id_to_index"),
    Hook(f"{_GPU}.input_batch:InputBatch", "input_ids logits_indices"),
    Hook(f"{_GRAPHS}:CudaGraphManager.dispatch", "num_reqs num_tokens uniform_token_count num_active_loras"),
    Hook(f"{_GRAPHS}:CudaGraphManager", "_graphs_captured"),
    Hook(f"{_SPECULATOR}.reset_state"),
    Hook(f"{_GPU}.warmup:_warmup_block_counter", "model_runner"),
    Hook(f"{_GPU}.warmup:_cap_num_warmup_reqs", "model_runner num_reqs num_tokens_per_req"),
    Hook(
        "vllm.v1.core.sched.output:SchedulerOutput",
        "make_empty scheduled_cached_reqs finished_req_ids new_block_ids_to_zero",
    ),
    Hook("vllm.v1.core.sched.output:CachedRequestData", "req_ids new_block_ids num_computed_tokens num_output_tokens"),
    Hook("vllm.v1.core.sched.output:NewRequestData", "req_id sampling_params"),
    Hook(f"{_GPU}.kv_connector:KVConnector.set_disabled", "disabled"),
    Hook(f"{_GPU}.eplb_utils:EPLBController.suppress"),
    Hook("vllm.v1.outputs:AsyncModelRunnerOutput.get_output"),
    Hook("vllm.distributed.parallel_state:GroupCoordinator", "cpu_group broadcast"),
    # Metrics.
    Hook("vllm.v1.metrics.stats:SchedulerStats", "spec_decoding_stats"),
    Hook("vllm.v1.engine.core:EngineCoreProc._make_ready_response", wrapper="vllm_ext._metrics:send_info"),
    Hook("vllm.v1.engine.core_client:MPClient._apply_ready_response", "payload", "vllm_ext._metrics:receive_info"),
    Hook("vllm.v1.engine:EngineCoreOutputs", "scheduler_stats"),
    Hook(
        "vllm.v1.spec_decode.metrics:SpecDecodingStats",
        "new num_drafts num_draft_tokens num_draft_tokens_per_pos",
    ),
    Hook(_LOGGER, "per_engine_labelvalues vllm_config"),
    Hook(f"{_LOGGER}.__init__", "vllm_config", "vllm_ext._metrics:create_logger"),
    Hook(
        f"{_LOGGER}.record",
        "scheduler_stats iteration_stats mm_cache_stats engine_idx",
        "vllm_ext._metrics:record",
    ),
)

STEERING_HOOKS = (
    Hook("vllm.entrypoints.launchers.app:register_api_routers", "args app", "vllm_ext._steering:register_routes"),
    Hook("vllm.v1.engine.async_llm:AsyncLLM", "engine_core vllm_config is_paused pause_generation resume_generation"),
    Hook("vllm.v1.engine.core_client:AsyncMPClient.call_utility_all_async", "method"),
)
