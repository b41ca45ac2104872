"""Everything in SGLang that the adapter relies on. To follow a new release, start here."""

from dspark_plugin.runtime import Hook

_ARGS = "sglang.srt.server_args:ServerArgs"

DOORS = (
    Hook(_ARGS, "speculative_algorithm _resolution_finished __dict__"),
    Hook(f"{_ARGS}.add_cli_args", "parser", "sglang_ext._flags:add_flags"),
    Hook(f"{_ARGS}.from_cli_args", "args", "sglang_ext._flags:keep_flags"),
    Hook(f"{_ARGS}.resolve_once", wrapper="sglang_ext._entry:resolve"),
)

_SCHEDULER = "sglang.srt.managers.scheduler:Scheduler"
_DSPARK = "sglang.srt.speculative.dspark_components"
_WORKER = f"{_DSPARK}.dspark_worker_v2:DSparkWorkerV2"
_PLANNER = f"{_DSPARK}.dspark_planner:DSparkVerifyPlanner"
_PROPOSER = f"{_DSPARK}.dspark_draft:DraftBlockProposer"
_OBSERVERS = f"{_DSPARK}.dspark_observability:DsparkStepObservers"
_EXECUTOR = f"{_DSPARK}.dspark_verify:TargetVerifyExecutor"
_EPILOGUE = f"{_DSPARK}.dspark_verify:DsparkVerifyEpilogue"
_INJECTOR = f"{_DSPARK}.dspark_kv_inject:TargetHiddenKvInjector"
_EXECUTION = "sglang.srt.model_executor"
_CONTEXT = "sglang.srt.runtime_context"
_RUNNER = f"{_EXECUTION}.model_runner:ModelRunner"
_CONFIGURATOR = "sglang.srt.mem_cache.kv_cache_configurator:KVCacheConfigurator"
_LAYOUT = "sglang.srt.speculative.ragged_verify:RaggedVerifyLayout"
_MODEL = "sglang.srt.configs.model_config:ModelConfig"
_SAMPLER = "sglang.srt.layers.sampler:Sampler"
_DRAFTER = "sglang.srt.models.dspark:DSparkDraftMixin"

HOOKS = (
    # The launch and its mode.
    Hook(
        _ARGS,
        "speculative_dspark_sps_table_path speculative_dspark_confidence_sts_path speculative_attention_mode "
        "prefill_attention_backend decode_attention_backend disaggregation_mode attn_dp_size attn_cp_size dcp_size "
        "ep_size enable_hisparse enable_two_batch_overlap disable_cuda_graph_padding disable_overlap_schedule "
        "model_path revision served_model_name device quantization kv_cache_dtype tp_size enable_metrics "
        "speculative_draft_model_path speculative_draft_model_revision speculative_num_draft_tokens attention_backend "
        "enable_lora lora_paths moe_a2a_backend cuda_graph_persistence enable_nvidia_megakernel enable_amd_monokernel "
        "linear_attn_backend linear_attn_decode_backend linear_attn_verify_backend",
    ),
    Hook(
        "sglang.srt.environ:Envs",
        "SGLANG_RAGGED_VERIFY_MODE SGLANG_DSPARK_STS_COLLECT_PATH SGLANG_DSPARK_ENABLE_SPS_RECORD "
        "SGLANG_DSPARK_USE_GREEDY_DRAFT SGLANG_SIMULATE_ACC_LEN SGLANG_OPT_USE_ONLINE_COMPRESS",
    ),
    Hook(f"{_ARGS}.check_server_args", wrapper="sglang_ext._launch:check_arguments"),
    Hook(
        "sglang.srt.layers.attention.base_attn_backend:AttentionBackend",
        "supports_ragged_verify_graph needs_cpu_seq_lens",
    ),
    Hook(f"{_CONTEXT}:get_platform"),
    Hook(_MODEL, "has_asymmetric_kv hf_config hf_text_config attention_arch head_dim dtype"),
    Hook("sglang.srt.configs.hybrid_arch:hybrid_kda_config", "model_config"),
    Hook(_SCHEDULER, "server_args draft_worker tp_worker req_to_token_pool max_total_num_tokens"),
    Hook("sglang.srt.mem_cache.memory_pool:ReqToTokenPool", "req_to_token"),
    Hook(
        "sglang.srt.distributed.parallel_state:GroupCoordinator", "cpu_group ranks rank_in_group world_size broadcast"
    ),
    Hook(f"{_SCHEDULER}.__init__", "server_args", "sglang_ext._start:create"),
    Hook(f"{_SCHEDULER}.__init__", "server_args", "sglang_ext._entry:report_exit"),
    Hook(f"{_SCHEDULER}.maybe_init_draft_worker", wrapper="sglang_ext._start:build_drafter"),
    # The memory that the mode takes.
    Hook(f"{_SCHEDULER}.init_memory_pools", wrapper="sglang_ext._start:build_pools"),
    Hook(f"{_SCHEDULER}.init_all_attention_backends", wrapper="sglang_ext._memory:make_buffers"),
    Hook(f"{_CONTEXT}:get_buffer", "name factory"),
    Hook(_RUNNER, "capture_tail_hooks is_draft_worker token_to_kv_pool model_config dtype spec_aux_config"),
    Hook(
        _ARGS,
        "max_running_requests cuda_graph_config page_size enable_deterministic_inference "
        "triton_attention_num_kv_splits triton_attention_split_tile_size",
    ),
    Hook("sglang.srt.environ:Envs", "SGLANG_TRITON_DECODE_SPLIT_TILE_SIZE"),
    Hook(
        _MODEL,
        "context_len vocab_size hidden_size sliding_window_size v_head_dim swa_v_head_dim kv_lora_rank "
        "get_max_num_attention_heads",
    ),
    Hook(_CONFIGURATOR, "server_args device is_draft_worker model_config spec_aux_config"),
    Hook(f"{_CONFIGURATOR}._profile_available_bytes", wrapper="sglang_ext._memory:kv_bytes"),
    Hook(
        "sglang.srt.model_executor.model_runner_components.spec_aux_hidden_state:SpecAuxHiddenStateConfig",
        "dflash_target_layer_ids",
    ),
    Hook(_EPILOGUE, "max_bs"),
    Hook(f"{_EPILOGUE}.capture_hook", "runner", "sglang_ext._memory:capture_epilogue"),
    # Narrower steps.
    Hook(f"{_SCHEDULER}.init_all_cuda_graphs", wrapper="sglang_ext._start:capture_graphs"),
    # A later hook lies outside an earlier one, so this closes the capture once the widths are built.
    Hook(f"{_SCHEDULER}.init_all_cuda_graphs", wrapper="sglang_ext._widths:close_capture_last"),
    Hook(f"{_EXECUTION}.model_runner_components.cuda_graph_setup:finalize_cuda_graph_capture", "model_runner"),
    Hook("sglang.srt.models.dspark:build_confidence_head", "config", "sglang_ext._start:build_head"),
    Hook(f"{_RUNNER}.init_decode_cuda_graph", wrapper="sglang_ext._widths:recapture"),
    Hook(_RUNNER, "_get_attention_backend attn_backend decode_cuda_graph_runner lora_manager runner_ids"),
    Hook(f"{_EXECUTION}.model_runner_components.cuda_graph_setup:capture_decode_graph", "model_runner"),
    Hook(f"{_EXECUTION}.runner.decode_cuda_graph_runner:get_batch_sizes_to_capture", "model_runner"),
    Hook(f"{_EXECUTION}.runner.decode_cuda_graph_runner:DecodeCudaGraphRunner", "capture_bs capture_num_tokens max_bs"),
    Hook(
        "sglang.srt.layers.attention.base_attn_backend:AttentionBackend",
        "prefill_attention_backend_str decode_attention_backend_str",
    ),
    Hook("sglang.srt.mem_cache.kv.alloc.runner_ids:RunnerIds", "bind_and_verify_backends space"),
    Hook("sglang.srt.lora.lora_manager:LoRAManager", "lora_backend init_decode_cuda_graph_batch_info"),
    Hook("sglang.srt.lora.backend.base_backend:BaseLoRABackend", "init_decode_cuda_graph_batch_info"),
    Hook(_WORKER, "verify_num_draft_tokens _block_pos_offsets _verify_executor _observers _kv_injector"),
    Hook(_EXECUTOR, "verify_num_draft_tokens gamma kv_injector _tp_sync"),
    Hook(f"{_EXECUTOR}.run_non_compact", wrapper="sglang_ext._worker:verify"),
    Hook("sglang.srt.sampling.verify_accept:BlockAccept", "num_correct_drafts bonus_tokens cap_trim_lens"),
    # Copies.
    Hook(
        "sglang.srt.speculative.spec_info:SpeculativeAlgorithm.resolve_max_speculative_num_draft_tokens",
        "server_args",
        "sglang_ext._launch:widest_window",
    ),
    Hook(f"{_CONTEXT}:max_speculative_num_draft_tokens"),
    Hook(f"{_CONTEXT}:_ConfigBag", "_set override"),
    Hook(f"{_RUNNER}.max_shared_logits_buffer_rows", wrapper="sglang_ext._memory:shared_logits_rows"),
    Hook(f"{_EXECUTOR}.run_compact", wrapper="sglang_ext._worker:verify"),
    Hook(_EXECUTOR, "verify_epilogue"),
    Hook(_PLANNER, "verify_num_draft_tokens _uniform_layout_cache"),
    Hook(_INJECTOR, "verify_num_draft_tokens _block_pos_offsets"),
    Hook("sglang.srt.managers.schedule_batch:Req", "origin_input_ids output_ids kv retraction_count"),
    Hook("sglang.srt.managers.req:ReqKvInfo", "req_pool_idx"),
    Hook(f"{_DSPARK}.dspark_planner:VerifyWindow", "positions_2d iteration_ids"),
    # Sparing the drafter work.
    Hook(
        _ARGS,
        "enable_hierarchical_cache enable_unified_cache_external_linker enable_unified_memory enable_lmcache "
        "enable_flexkv radix_cache_backend disaggregation_decode_enable_offload_kvcache",
    ),
    Hook(_MODEL, "model_is_mrope"),
    Hook("sglang.srt.mem_cache.kv.alloc.id_space:IdSpaceKind", "SLIDING_WINDOW"),
    Hook("sglang.srt.speculative.dflash_info_v2:DFlashDraftInputV2", "bonus_tokens nxt_kv_lens_cpu"),
    Hook(_WORKER, "_draft_is_moe _sharded_accept _acceptance_estimator _draft_context draft_model_runner"),
    Hook(_EPILOGUE, "draft_tokens_buf"),
    Hook(
        f"{_DSPARK}.dspark_planner:alloc_verify_window",
        "batch bs device verify_num_draft_tokens block_pos_offsets model_runner seq_lens_cpu",
    ),
    Hook(f"{_DSPARK}.dspark_draft:resolve_draft_params", "sampling_info bs device"),
    Hook(
        f"{_EXECUTOR}.commit_hidden",
        "batch layout hidden_strided verify_window logits_output",
        "sglang_ext._worker:store_context",
    ),
    Hook(f"{_INJECTOR}.inject_target_hidden", "target_hidden cache_loc positions"),
    Hook(f"{_INJECTOR}.inject_prefill", wrapper="sglang_ext._worker:store_prompt"),
    Hook(_INJECTOR, "ids_for swa_ring_size"),
    # Checkpoints: every dialect and every head.
    Hook(
        "sglang.srt.hf_transformers.config:HfModelConfigParser.parse",
        "model trust_remote_code revision",
        "sglang_ext._checkpoints:parse_config",
    ),
    Hook(f"{_DRAFTER}.load_weights", "weights", "sglang_ext._models:load_weights"),
    Hook(_DRAFTER, "_build_fused_kv_write_bundle _stacked_ctx_kv_params lm_head markov_head"),
    Hook("sglang.srt.models.dspark:VanillaMarkov", "markov_w1 markov_w2 step_bias step_logits_dtype"),
    Hook("sglang.srt.layers.vocab_parallel_embedding:VocabParallelEmbedding", "quant_method tp_size shard_indices"),
    Hook("sglang.srt.models.dflash:DFlashAttention", "kv_proj_only apply_k_norm qkv_proj save_kv_cache"),
    Hook("sglang.srt.models.dflash:DFlashDecoderLayer.forward", "positions hidden_states forward_batch residual"),
    Hook(f"{_DRAFTER}.compute_base_logits", "hidden", "sglang_ext._vocabulary:base_logits"),
    Hook(f"{_DRAFTER}.attach_shared_modules", "embed_tokens lm_head", "sglang_ext._vocabulary:attach_head"),
    *(
        Hook(
            f"{_DSPARK}.{module}:select_draft_hidden_without_anchor",
            "hidden_states bs gamma",
            "sglang_ext._models:drop_anchor_rows",
        )
        for module in ("dspark_draft", "dspark_draft_sampler")
    ),
    Hook(
        f"{_DSPARK}.dspark_draft:_draft_step",
        "markov_head prev_tokens base_logits hidden_states state temperatures noise step logits_out",
        "sglang_ext._models:draft_slot",
    ),
    # The scheduler: plan before a step, observe after it.
    Hook("sglang.srt.managers.schedule_batch:Req", "rid seqlen finished is_retracted grammar sampling_params"),
    Hook(
        "sglang.srt.managers.schedule_batch:ScheduleBatch",
        "reqs forward_mode is_extend_in_batch after_idle_gap seq_lens seq_lens_cpu seq_lens_sum req_pool_indices "
        "sampling_info",
    ),
    Hook(
        "sglang.srt.managers.utils:GenerationBatchResult",
        "accept_lens cap_lens can_run_cuda_graph copy_done next_token_ids speculative_num_draft_tokens __dict__",
    ),
    Hook(f"{_EXECUTION}.forward_mode:ForwardMode.is_decode"),
    Hook(f"{_EXECUTION}.forward_mode:ForwardMode.is_extend"),
    Hook(f"{_SCHEDULER}.run_batch", "batch", "sglang_ext._scheduling:run_batch"),
    Hook(f"{_SCHEDULER}.process_batch_result", "batch result", "sglang_ext._scheduling:process_result"),
    Hook(f"{_SCHEDULER}.get_num_allocatable_reqs", "running_bs", "sglang_ext._scheduling:admissible"),
    Hook(f"{_SCHEDULER}._on_step_launch", "batch", "sglang_ext._scheduling:launch_step"),
    Hook(f"{_SCHEDULER}._record_scheduler_state_for_paused_engine", wrapper="sglang_ext._scheduling:pause"),
    Hook(f"{_SCHEDULER}.get_max_running_requests"),
    Hook(
        "sglang.srt.disaggregation.decode:SchedulerDisaggregationDecodeMixin._get_new_prebuilt_batch",
        "running_batch",
        "sglang_ext._scheduling:admit_prefilled",
    ),
    # The worker: carry out the plan.
    Hook(_WORKER, "gamma _hosts_draft _tp_sync _verify_planner _verify_epilogue _proposer draft_model model_runner"),
    Hook(f"{_WORKER}.forward_batch_generation", "batch", "sglang_ext._worker:forward"),
    Hook("sglang.srt.speculative.spec_tp_sync:SpecTpSync", "_tp_group enabled sync"),
    Hook("sglang.srt.speculative.spec_tp_sync:SpecTpSyncSite", "DSPARK_PLAN DSPARK_ACCEPT_GREEDY DSPARK_ACCEPT_SAMPLE"),
    Hook(
        f"{_PROPOSER}.propose",
        "batch draft_input verify_window bs device target_model sampling_info",
        "sglang_ext._worker:propose",
    ),
    Hook(
        f"{_DSPARK}.dspark_draft:DraftProposal",
        "draft_block_ids draft_block confidence confidence_raw folded verify_ids acceptance_features",
    ),
    Hook(
        f"{_DSPARK}.dspark_draft:DraftBlockResult",
        "draft_tokens corrected_logits greedy_mask temperatures greedy_draft vocab_shard",
    ),
    # The layout of a step.
    Hook(
        _PLANNER,
        "gamma is_compact_mode model_runner _is_verify_all _dynamic_graph_tier _schedule_cfg _budget_planner "
        "schedules_verify_budget _align_verify_tokens_to_graph_tier",
    ),
    Hook(f"{_DSPARK}.dspark_planner:DSparkScheduleConfig", "survival_eps"),
    Hook(f"{_DSPARK}.dspark_planner:HostConfidenceBudgetPlanner", "forced_budget_frac"),
    Hook("sglang.srt.managers.overlap_utils:FutureMap", "needs_confidence_relay"),
    Hook(f"{_PLANNER}.prepare_verify_budget", "batch future_map", "sglang_ext._layout:prepare_budget"),
    # With overlap the budget is asked for twice: ahead of the step, to agree on a graph, and within it.
    Hook(f"{_PLANNER}._budget_from_resolved", "resolved", "sglang_ext._layout:budget"),
    Hook(f"{_PLANNER}.resolve_verify_token_budget", "draft_input confidence", "sglang_ext._layout:budget"),
    Hook(f"{_PLANNER}.schedule_layout", "req_pool_indices prefix_lens device confidence", "sglang_ext._layout:layout"),
    Hook(f"{_PLANNER}._plan_verifies_every_draft", "num_reqs budget"),
    Hook(f"{_PLANNER}._schedule_verify_lens", "req_pool_indices prefix_lens device confidence budget"),
    Hook(f"{_PLANNER}._budget_aligned_to_graph_tier", "req_pool_indices budget global_num_reqs dp_tier_num_tokens"),
    Hook(_LAYOUT, "verify_lens_cpu total_verify_tokens"),
    Hook(f"{_LAYOUT}.from_verify_lens_device", "verify_lens graph_num_tokens"),
    Hook(f"{_EXECUTOR}._run_ragged", "batch layout", "sglang_ext._layout:run_ragged"),
    Hook(f"{_EPILOGUE}.begin_step", "verify_lens armed", "sglang_ext._layout:begin_step"),
    Hook(f"{_EXECUTOR}.accept_and_finalize", "folded_accept", "sglang_ext._layout:accept"),
    Hook("sglang.srt.sampling.verify_accept:BlockAccept", "new_seq_lens"),
    # Counting the tokens that reach a request.
    Hook(
        "sglang.srt.managers.scheduler_components.batch_result_processor:stream_then_release", "stream reqs release_ops"
    ),
    Hook("sglang.srt.managers.schedule_batch:Req", "finished_len eos_token_ids tokenizer"),
    Hook("sglang.srt.sampling.sampling_params:SamplingParams", "ignore_eos stop_token_ids"),
    # The check at start.
    Hook("sglang.srt.managers.req:Req.__init__", "rid origin_input_text origin_input_ids sampling_params"),
    Hook("sglang.srt.managers.req:Req", "init_next_round_input lock last_node extend_end logprob_start_len"),
    Hook("sglang.srt.sampling.sampling_params:SamplingParams.normalize", "tokenizer"),
    Hook(
        "sglang.srt.managers.schedule_batch:ScheduleBatch.init_new",
        "reqs req_to_token_pool token_to_kv_pool_allocator tree_cache model_config spec_algorithm",
    ),
    Hook("sglang.srt.managers.schedule_batch:ScheduleBatch", "prepare_for_extend prepare_for_decode forward_iter"),
    Hook("sglang.srt.mem_cache.common:release_kv_cache", "req tree_cache checkpoint"),
    Hook(
        _SCHEDULER,
        "schedule_stream device_module page_size chunked_prefill_size max_prefill_tokens max_req_len forward_ct "
        "tree_cache token_to_kv_pool_allocator sampling_params_pool dp_attn_adapter batch_result_processor",
    ),
    Hook(_WORKER, "_observe_acceptance"),
    # Steering.
    Hook(
        "sglang.srt.managers.tokenizer_manager:TokenizerManager.__init__",
        "server_args",
        "sglang_ext._steering:open_front_end",
    ),
    Hook("sglang.srt.managers.tokenizer_manager:TokenizerManager", "set_internal_state get_internal_state"),
    Hook(f"{_SCHEDULER}.set_internal_state", "recv_req", "sglang_ext._steering:set_state"),
    Hook(f"{_SCHEDULER}.get_internal_state", "recv_req", "sglang_ext._steering:get_state"),
    Hook("sglang.srt.sampling.sampling_params:SamplingParams", "custom_params max_new_tokens top_k sampling_seed"),
    Hook("sglang.srt.managers.io_struct:GetInternalStateReqOutput", "internal_state"),
    Hook(_WORKER, "_mask_token_id"),
    # Seeds.
    Hook(
        "sglang.srt.sampling.sampling_params_pool:_any_row_with_seed", "has_seed top_ks", "sglang_ext._seeds:any_seed"
    ),
    Hook(f"{_WORKER}._forward_decode", "batch", "sglang_ext._seeds:decode"),
    Hook(
        f"{_DSPARK}.dspark_verify:accept_draft_tokens",
        "candidates target_logits draft_block sampling_info draft_input gamma verify_num_draft_tokens",
    ),
    Hook(
        "sglang.srt.sampling.sampling_batch_info:SamplingBatchInfo",
        "temperatures top_ps top_ks min_ps sampling_seeds sampling_mask_batch_indices grammars greedy facts "
        "vocab_size copy_for_forward",
    ),
    Hook("sglang.srt.sampling.sampling_batch_info:SamplingFacts", "all_greedy"),
    Hook(_RUNNER, "sampling_pipeline"),
    Hook("sglang.srt.sampling.sampling_pipeline:SamplingPipeline", "sampler"),
    Hook(_SAMPLER, "enable_deterministic"),
    Hook(
        f"{_SAMPLER}.forward",
        "logits_output sampling_info return_logprob top_logprobs_nums token_ids_logprobs positions",
    ),
    Hook(
        f"{_SAMPLER}._sample_from_probs",
        "probs sampling_info positions simple_sampling_case",
        "sglang_ext._seeds:draw",
    ),
    # SGLang's own recorder of confidences.
    Hook(_OBSERVERS, "_sts_collect_path"),
    Hook(f"{_DSPARK}.dspark_observability:compute_dflash_correct_drafts_and_bonus", "candidates target_predict"),
    Hook(f"{_OBSERVERS}.observe_verify_step", wrapper="sglang_ext._worker:record_labels"),
)
