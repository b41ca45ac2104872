"""A server, as the checks that both engines share take it."""

from dspark_plugin.scheduler import Controller
from dspark_plugin.support import CONTROL_ROUTE
from tests import copying, trees
from tests.families.checks import Served

_EVERY_KIND, _COPIES, _TREES = 1, 2, 3
"""A test steers `min_user_tokens_per_s` to one of these, to choose the plans of `forcing_plans`."""


def served(sglang, rows):
    def generate(prompts, tokens):
        return sglang.generate(prompts, {"temperature": 0, "max_new_tokens": tokens})

    return Served(generate, lambda changes: sglang.post(CONTROL_ROUTE, changes), sglang.counted, rows)


def forcing_plans():
    """A spy. Under every kind of step, a request is also retracted in each fourth."""
    from sglang.srt.managers import scheduler

    plans = {_EVERY_KIND: copying.every_kind(), _COPIES: copying.copies_alone(), _TREES: trees.by_turns()}
    own = Controller.plan

    def plan(controller, shape):
        chosen = controller.options.min_user_tokens_per_s
        scheduler.TEST_RETRACT, scheduler.TEST_RETRACT_INTERVAL = chosen == _EVERY_KIND, 4
        return plans.get(chosen, own)(controller, shape)

    Controller.plan = plan


def check_every_kind_of_step_with_retraction(sglang, rows):
    served(sglang, rows).steer({"policy": "auto", "min_user_tokens_per_s": _EVERY_KIND})
    rows = [*rows[:2], rows[-1]]
    with sglang.counted() as count:
        outputs = sglang.outputs([row["prompt_ids"] for row in rows], {"temperature": 0, "max_new_tokens": 48})
    assert [output["output_ids"] for output in outputs] == [row["output_ids"][:48] for row in rows]
    assert sum(output["meta_info"]["num_retractions"] for output in outputs) > 0 < count["plain_rounds"]
    assert 0 < count["copied_accepted_tokens"] < count["accepted_tokens"] < count["verified_tokens"]


def check_trees(sglang, rows):
    served(sglang, rows).steer({"policy": "auto", "min_user_tokens_per_s": _TREES})
    with sglang.counted() as count:
        outputs = served(sglang, rows).generate([row["prompt_ids"] for row in rows[:4]], 40)
    assert outputs == [row["output_ids"][:40] for row in rows[:4]]
    trees.check_branches_were_accepted(count)


def only_copy(sglang):
    sglang.post(CONTROL_ROUTE, {"policy": "auto", "min_user_tokens_per_s": _COPIES})


def leaving_out_the_check():
    """A spy."""
    from dspark_plugin.runtime import starting
    from dspark_plugin.runtime.monitoring import StartCheck

    starting.check_steps = lambda *_: StartCheck(not_run="a test has left it out")
