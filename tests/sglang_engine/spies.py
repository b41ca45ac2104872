"""Run in a test server before it starts. Its scheduler inherits what they patch."""

import functools

from dspark_plugin.cpu._graph import Graph
from dspark_plugin.scheduler._controller import Controller
from dspark_plugin.scheduler._step import Plan
from dspark_plugin.scheduler.confidence import COPY
from tests.copying import past_the_joins
from tests.scenarios import miscounted_rounds
from tests.sglang_engine.servers import note


def on_controller():
    plan, observe = Controller.plan, Controller.observe

    def noted_plan(controller, shape):
        made = plan(controller, shape)
        note(
            "plan",
            budget=made.budget,
            most=shape.max_drafts,
            requests=shape.requests,
            pays=controller.drafts,
            sampled=shape.sampled,
        )
        return made

    def noted_observe(controller, outcome):
        fields = ("proposed", "verify_lens", "accepted", "kinds", "confidence_logits")
        rounds = {name: value.tolist() for name in fields if (value := getattr(outcome, name)) is not None}
        rounds["miscounted"] = 0 if outcome.tree_nodes else miscounted_rounds(outcome)
        rounds["copy_lengths"] = outcome.lookups[COPY].lengths.tolist() if COPY in outcome.lookups else []
        rounds["tree_tokens"] = outcome.tree_nodes * len(outcome.ids)
        rounds["past_the_joins"] = past_the_joins(outcome)
        note("outcome", timed=len(outcome.timed), delivered=outcome.delivered, **rounds)
        observe(controller, outcome)

    Controller.plan, Controller.observe = noted_plan, noted_observe


def after_each_draft_pass(action):
    """`action` gets the proposer and what the drafter proposed for a planned step. It may return another proposal."""
    from sglang_ext.worker._proposer import Proposer

    draft = Proposer._draft
    Proposer._draft = lambda proposer, *given: action(proposer, made := draft(proposer, *given)) or made


def on_drafts():
    def noted(proposer, proposal):
        tokens, logits = proposal.draft_block.draft_tokens.tolist(), proposal.confidence_raw.tolist()
        note("block", tokens=tokens, logits=logits, confidences=proposal.confidence.tolist())

    after_each_draft_pass(noted)


def replacing(module, name, wrapper):
    """For one of the adapter's hooks, whose declaration must stay on it."""
    setattr(module, name, functools.wraps(getattr(module, name))(wrapper))


def plain_every_third_step():
    plan, steps = Controller.plan, iter(range(10**9))
    Controller.plan = lambda *args: plan(*args) if next(steps) % 3 else Plan(budget=0, draft=False)


def unchecked():
    """For a control whose fault the check at start would find, and turn off."""
    from dspark_plugin.runtime import starting
    from dspark_plugin.runtime.monitoring import StartCheck

    starting.check_steps = lambda *_: StartCheck(not_run="a test has left it out")


def lenient():
    from sglang_ext.cpu import _kernels

    reject = _kernels.reject
    _kernels.reject = lambda original, **given: reject(
        original, **given | {"uniform_samples": given["uniform_samples"] / 1e3}
    )


def on_draft_widths():
    from sglang.srt.models.dspark import VanillaMarkov

    from sglang_ext.cpu import _layers

    def noting(function, rows):
        return lambda *args: (note("width", rows=len(rows(*args).weight)), function(*args))[1]

    _layers.draft_logits = noting(_layers.draft_logits, lambda original, hidden, lm_head: lm_head)
    VanillaMarkov.project_bias = noting(VanillaMarkov.project_bias, lambda head, latent: head.markov_w2)


def once_started(action):
    """Call `action` with the scheduler, before its first step."""
    from sglang.srt.managers.scheduler import Scheduler

    loop = Scheduler.run_event_loop
    Scheduler.run_event_loop = lambda scheduler: (action(scheduler), loop(scheduler))


def on_passes():
    """Each pass of either model in a decode step: its tokens, and whether the stand-in replayed it."""
    from sglang.srt.model_executor.model_runner import ModelRunner

    forward, replay, replays = ModelRunner.forward, Graph.replay, []

    def noted(runner, batch, *rest, **more):
        replays.clear()
        result = forward(runner, batch, *rest, **more)
        if not batch.forward_mode.is_extend_without_speculative():
            whose = "drafter" if runner.is_draft_worker else "target"
            note(whose, requests=batch.batch_size, tokens=len(batch.input_ids), replayed=bool(replays))
        return result

    ModelRunner.forward, Graph.replay = noted, lambda graph: (replays.append(graph), replay(graph))
