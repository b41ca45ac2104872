"""`dspark demo`: a few prompts through a real server, with the bundled drafter."""

from dataclasses import dataclass

from dspark_plugin.commands._launch import EngineCommand
from dspark_plugin.drafter import DRAFTER, TARGET
from dspark_plugin.support.prompts import PROMPTS
from dspark_plugin.support.reports import progress
from dspark_plugin.support.servers import EngineServer

_MAX_NEW_TOKENS = 96
_EDIT = """Rename the argument `rows` to `records` in this function. Reply with the whole function.

```python
def total_by_city(rows, minimum=0):
    totals = {}
    for city, amount in rows:
        if amount >= minimum:
            totals[city] = totals.get(city, 0) + amount
    return sorted(totals.items(), key=lambda pair: pair[1], reverse=True)
```"""


@dataclass(frozen=True, kw_only=True)
class Answer:
    domain: str
    prompt: str
    text: str
    tokens: int
    rounds: int
    accepted_length: float
    """Tokens gained per round, the bonus token included."""
    verified_share: float
    """Verified drafts over proposed drafts."""
    plain_share: float
    """Rounds that ran no draft, over all rounds."""
    copied_share: float
    """Tokens that came from a copy, over all tokens."""


@dataclass(frozen=True, kw_only=True)
class DemoResult:
    engine: str
    device: str
    target: str
    startup_line: str
    answers: list[Answer]


def run_demo(engine: str | None) -> DemoResult:
    launch = EngineCommand.find(engine, target=TARGET, drafter=str(DRAFTER))
    progress("The first start downloads 270 MB.")
    with launch.serve(max_requests=8, max_length=2048, gpu_share=0.3) as (server, startup_line):
        answers, prompts = [], [*PROMPTS, ("edit", _EDIT)]
        for number, (domain, prompt) in enumerate(prompts, 1):
            progress(f"\n[{number}/{len(prompts)}] {prompt}")
            answers.append(_ask(server, domain, prompt))
            progress(answers[-1].text)
    return DemoResult(
        engine=launch.engine, device=launch.device, target=TARGET, startup_line=startup_line, answers=answers
    )


def _ask(server: EngineServer, domain: str, prompt: str) -> Answer:
    before = server.counters()
    body = {
        "model": TARGET,
        "messages": [{"role": "user", "content": prompt}],
        "temperature": 0,
        "max_tokens": _MAX_NEW_TOKENS,
    }
    reply = server.post("/v1/chat/completions", body)
    added = server.counters() - before
    rounds, proposed = added["dspark_rounds_total"], added["dspark_proposed_tokens_total"]
    return Answer(
        domain=domain,
        prompt=prompt,
        text=reply["choices"][0]["message"]["content"],
        tokens=reply["usage"]["completion_tokens"],
        rounds=rounds,
        accepted_length=1 + added["dspark_accepted_tokens_total"] / max(rounds, 1),
        verified_share=added["dspark_verified_tokens_total"] / max(proposed, 1),
        copied_share=min(added["dspark_copied_accepted_tokens_total"] / reply["usage"]["completion_tokens"], 1),
        plain_share=added["dspark_plain_rounds_total"] / max(rounds, 1),
    )
