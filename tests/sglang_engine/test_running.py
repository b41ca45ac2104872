"""What a running server goes through besides requests: pauses, idle spells, and new weights."""

import functools

import pytest
import torch
from safetensors.torch import load_file

from dspark_plugin.drafter.model._padding import W2
from dspark_plugin.runtime.device import _clock
from dspark_plugin.scheduler._controller import Controller
from tests.sglang_engine import spies
from tests.sglang_engine.servers import note, server, speculation
from tests.support import PAIRS, SPECULATORS, expected, padded_drafter

ROWS = expected()
PROMPTS, OUTPUTS = [row["prompt_ids"] for row in ROWS], [row["output_ids"] for row in ROWS]
HOUR = 3600
# With this transfer a request needs no prefill server. It decodes from a cache of zeros.
ONLY_DECODING = "--disaggregation-mode=decode", "--disaggregation-transfer-backend=fake"
ONLY_DECODING += ("--disaggregation-decode-retraction-backup=cpu_tensor",)


def an_hour_passes_in(method):
    """On the step clock, whenever the scheduler calls this."""
    from sglang.srt.managers.scheduler import Scheduler

    wait, record, observe, hours = getattr(Scheduler, method), _clock._HostEvent.record, Controller.observe, [0]

    def waited(scheduler):
        hours[0] += 1
        wait(scheduler)

    def later(event):
        record(event)
        event._seconds += hours[0] * HOUR

    def noted(controller, outcome):
        for sample in outcome.timed:
            note("timed", seconds=sample.seconds, hours=hours[0])
        observe(controller, outcome)

    setattr(Scheduler, method, waited)
    _clock._HostEvent.record, Controller.observe = later, noted


def pause_after_every_fifth_step():
    from sglang.srt.managers.io_struct import ContinueGenerationReqInput, PauseGenerationReqInput
    from sglang.srt.managers.scheduler import Scheduler

    ingest, paused_after = Scheduler.ingest_requests, {0}

    def pausing(scheduler, *args, **kwargs):
        if scheduler.pause_state.paused:
            scheduler.continue_generation(ContinueGenerationReqInput(torch_empty_cache=False))
        elif scheduler.forward_ct % 5 == 0 and scheduler.forward_ct not in paused_after:
            paused_after.add(scheduler.forward_ct)
            scheduler.pause_generation(PauseGenerationReqInput(mode="in_place"))
        return ingest(scheduler, *args, **kwargs)

    Scheduler.ingest_requests = pausing


def check_no_step_took_an_hour(sglang):
    timed = sglang.notes("timed")
    assert len({sample["hours"] for sample in timed}) > 1
    assert max(sample["seconds"] for sample in timed) < HOUR


def test_a_pause_is_no_steps_time():
    hours = functools.partial(an_hour_passes_in, "_record_scheduler_state_for_paused_engine")
    with server(*speculation(), spies=[pause_after_every_fifth_step, hours]) as sglang:
        assert sglang.generate(PROMPTS) == OUTPUTS
        check_no_step_took_an_hour(sglang)


def name_no_prefill_server():
    from sglang.srt.disaggregation import decode

    decode._bootstrap_addr = lambda request: ""


def test_a_server_that_only_decodes_times_no_idle_spell_and_keeps_to_a_floor():
    watching = [functools.partial(an_hour_passes_in, "on_idle"), spies.on_controller, name_no_prefill_server]
    params = {"temperature": 0, "max_new_tokens": 16, "ignore_eos": True}
    with server(*speculation(min_user_tokens_per_s=1e9), *ONLY_DECODING, spies=watching) as sglang:
        for requests in (1, 1, 4):
            assert [len(ids) for ids in sglang.generate(PROMPTS[:requests], params)] == [16] * requests
        check_no_step_took_an_hour(sglang)
        assert max(plan["requests"] for plan in sglang.notes("plan")) == 1


def held_by(drafter):
    """Its weights, and the plugin's copies of some. A graph reads each where it lay at capture."""
    held = dict(drafter.named_parameters())
    if vocabulary := getattr(drafter, "dspark_vocabulary", None):
        held |= {
            name: tensor for name, tensor in zip(("ids", "own head"), vocabulary, strict=True) if tensor is not None
        }
    if narrowed := getattr(drafter.markov_head, "dspark_narrow", None):
        held["narrow " + W2] = narrowed[1].markov_w2.weight
    return held


def update_in_parts(path):
    def update(scheduler):
        drafter = scheduler.draft_worker.draft_model
        for name, tensor in load_file(f"{path}/model.safetensors").items():
            before = {key: (held.data_ptr(), held.clone()) for key, held in held_by(drafter).items()}
            drafter.load_weights([(name, tensor * 2 if tensor.is_floating_point() else tensor)])
            after = held_by(drafter)
            note(
                "update",
                name=name,
                changed=[key for key, (_, old) in before.items() if not torch.equal(old, after[key])],
                moved=[key for key, (address, _) in before.items() if address != after[key].data_ptr()],
            )

    spies.once_started(update)


@pytest.mark.parametrize("vocabulary", ["whole", "reduced", "padded"])
def test_an_update_of_one_tensor_changes_that_one_in_place(vocabulary, tmp_path):
    drafter = {
        "whole": lambda: PAIRS / "qwen3/drafter-gated",
        "reduced": lambda: SPECULATORS / "reduced-vocabulary",
        "padded": lambda: padded_drafter(tmp_path / "d")[0],
    }[vocabulary]()
    with server(*speculation(drafter), spies=[functools.partial(update_in_parts, drafter)]) as sglang:
        assert sglang.generate(PROMPTS[:2]) == OUTPUTS[:2]
        updates = sglang.notes("update")
    changed = {update["name"]: update["changed"] for update in updates}
    assert [update["moved"] for update in updates] == [[]] * len(updates)
    assert changed.pop(W2) == [W2, "narrow " + W2][: 1 + (vocabulary == "padded")]
    assert changed.pop("lm_head.weight", []) == ["own head"] * (vocabulary == "reduced")
    assert changed["confidence_head.proj.weight"] == ["confidence_head.proj.weight"]
    assert changed["fc.weight"] == ["fc.weight"]
    assert max(map(len, changed.values())) == 1
