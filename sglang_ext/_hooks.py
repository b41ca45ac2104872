"""Everything in SGLang that the adapter relies on. To follow a new release, start here."""

from dspark_plugin._hooks import Hook

_ARGS = "sglang.srt.server_args:ServerArgs"

DOORS = (
    Hook(_ARGS, "speculative_algorithm __dict__"),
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
_DRAFTER = "sglang.srt.models.dspark:DSparkDraftMixin"

HOOKS = (
    # The launch and its mode.
    Hook(
        _ARGS,
        "speculative_dspark_sps_table_path speculative_dspark_confidence_sts_path speculative_attention_mode "
        "prefill_attention_backend decode_attention_backend disaggregation_mode attn_dp_size attn_cp_size dcp_size "
        "ep_size enable_hisparse enable_two_batch_overlap disable_cuda_graph_padding disable_overlap_schedule",
    ),
    Hook(
        "sglang.srt.environ:Envs",
        "SGLANG_RAGGED_VERIFY_MODE SGLANG_DSPARK_STS_COLLECT_PATH SGLANG_DSPARK_ENABLE_SPS_RECORD "
        "SGLANG_DSPARK_USE_GREEDY_DRAFT SGLANG_SIMULATE_ACC_LEN SGLANG_OPT_USE_ONLINE_COMPRESS",
    ),
    Hook(f"{_ARGS}.check_server_args", wrapper="sglang_ext._launch:check_arguments"),
    Hook("sglang.srt.layers.attention.base_attn_backend:AttentionBackend", "supports_ragged_verify_graph"),
    Hook(f"{_SCHEDULER}.__init__", "server_args", "sglang_ext._start:create"),
    # Checkpoints: every dialect and every head.
    Hook(
        "sglang.srt.hf_transformers.config:HfModelConfigParser.parse",
        "model trust_remote_code revision",
        "sglang_ext._checkpoints:parse_config",
    ),
    Hook(f"{_DRAFTER}.load_weights", "weights", "sglang_ext._models:load_weights"),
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
    Hook("sglang.srt.managers.schedule_batch:Req", "seqlen finished is_retracted grammar sampling_params"),
    Hook("sglang.srt.managers.schedule_batch:ScheduleBatch", "reqs forward_mode is_extend_in_batch"),
    Hook("sglang.srt.managers.utils:GenerationBatchResult", "accept_lens cap_lens copy_done __dict__"),
    Hook(f"{_SCHEDULER}.run_batch", "batch", "sglang_ext._scheduling:run_batch"),
    Hook(f"{_SCHEDULER}.process_batch_result", "batch result", "sglang_ext._scheduling:process_result"),
    Hook(f"{_SCHEDULER}.get_num_allocatable_reqs", "running_bs", "sglang_ext._scheduling:admissible"),
    # The worker: carry out the plan.
    Hook(_WORKER, "gamma _hosts_draft _tp_sync _verify_planner _proposer draft_model model_runner"),
    Hook(f"{_WORKER}.forward_batch_generation", "batch", "sglang_ext._worker:forward"),
    Hook("sglang.srt.speculative.spec_tp_sync:SpecTpSync", "_tp_group enabled"),
    Hook("sglang.srt.speculative.spec_tp_sync:SpecTpSyncSite", "DSPARK_PLAN"),
    Hook(
        f"{_PROPOSER}.propose",
        "batch draft_input verify_window bs device target_model sampling_info",
        "sglang_ext._worker:propose",
    ),
    Hook(f"{_DSPARK}.dspark_draft:DraftProposal", "draft_block_ids draft_block confidence confidence_raw"),
    Hook(f"{_DSPARK}.dspark_draft:DraftBlockResult", "corrected_logits greedy_mask temperatures greedy_draft"),
    Hook(_PLANNER, "gamma is_compact_mode _is_verify_all _schedule_cfg _budget_planner"),
    Hook(f"{_DSPARK}.dspark_planner:DSparkScheduleConfig", "survival_eps"),
    Hook(f"{_DSPARK}.dspark_planner:HostConfidenceBudgetPlanner", "forced_budget_frac"),
    # With overlap the budget is asked for twice: ahead of the step, to agree on a graph, and within it.
    Hook(f"{_PLANNER}._budget_from_resolved", "resolved", "sglang_ext._worker:budget"),
    Hook(f"{_PLANNER}.resolve_verify_token_budget", "draft_input confidence", "sglang_ext._worker:budget"),
    Hook(f"{_PLANNER}.schedule_layout", "req_pool_indices prefix_lens device confidence", "sglang_ext._worker:layout"),
    Hook(_OBSERVERS, "_sts_collect_path"),
    Hook(f"{_DSPARK}.dspark_observability:compute_dflash_correct_drafts_and_bonus"),
    Hook(f"{_OBSERVERS}.observe_verify_step", wrapper="sglang_ext._worker:record_labels"),
)
