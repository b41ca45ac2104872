"""Where each kind of log keeps a request. Every entry of `_LOGS` turns its own records into ordinary rows."""

import re
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import chain
from typing import Any

from dspark_plugin.support.prompts._kinds import MOST_KEYS, Fields, fields_of, is_ids, objects_in, parsed

Rows = Iterator[tuple[str, Any]]  # each with where it stands in the file
_MOST_OPEN_REQUESTS = 4096
_NOT_GENERATIONS = {"span", "event", "agent", "tool", "chain", "retriever", "evaluator", "embedding", "guardrail"}
_NUMBERED = re.compile(r"(?:gen_ai\.(prompt|completion)|llm\.(input|output)_messages)\.(\d{1,6})\.(?:message\.)?(\w+)")


@dataclass(frozen=True)
class NoRequest:
    """In the place of a record that a log keeps beside its requests."""

    reason: str = "it is no request to a model"


def _langfuse(record: Fields) -> Any:
    if str(record["type"]).lower() in _NOT_GENERATIONS:
        return NoRequest()
    request = parsed(record.get("input"))
    request = request if isinstance(request, dict) else {"messages" if isinstance(request, list) else "input": request}
    return {"request": _parameters(record) | request, "response": parsed(record.get("output"))}


def _litellm(record: Fields) -> Any:
    """The request as the proxy received it is the more complete, where it was kept."""
    call_type = str(record.get("call_type", "")).lower()
    if not re.search("completion|responses|messages|^$", call_type):
        return NoRequest()
    sent = fields_of(parsed(record.get("proxy_server_request")))
    sent = fields_of(parsed(sent.get("body"))) or sent
    if not sent.keys() & {"messages", "input", "prompt"}:
        key = "input" if "responses" in call_type else "messages"
        sent = _parameters(record) | {key: record.get("messages")}
    return {"request": {"model": ""} | sent, "response": record.get("response")}


def _parameters(record: Fields) -> Fields:
    places = (record.get(key) for key in ("model_parameters", "modelparameters", "optional_params"))
    return {name: parsed(value) for place in places for name, value in fields_of(parsed(place)).items()}


def _span(record: Fields) -> Any:
    """OpenTelemetry's, whose attributes are an object, a list of pairs, or the record's own keys."""
    given = parsed(record.get("attributes", record))
    attributes = fields_of({str(each.get("key")): _any_value(each.get("value")) for each in objects_in(given)} or given)
    numbered: dict[bool, dict[int, Fields]] = {True: defaultdict(dict), False: defaultdict(dict)}
    for name, value in attributes.items():
        if found := _NUMBERED.fullmatch(name):
            numbered[(found[1] or found[2]) in ("prompt", "input")][int(found[3])][found[4]] = value
    asked, answered = (
        list(chain.from_iterable(map(_from_parts, objects_in(attributes.get(f"gen_ai.{way}.messages")))))
        or [message for _, message in sorted(numbered[way == "input"].items())]
        for way in ("input", "output")
    )
    if not asked:
        return NoRequest()
    system = attributes.get("gen_ai.system_instructions")
    if parts := objects_in(system):
        system = _from_parts({"parts": parts})[0]["content"]
    request = {"messages": asked, "system_prompt": system, "tools": attributes.get("gen_ai.tool.definitions")}
    return {"request": request, "response": next(iter(answered), None)}


def _any_value(value: Any) -> Any:
    """OTLP wraps each value in an object that names its type."""
    kind, inner = next(iter(value.items()), ("", None)) if isinstance(value, dict) else ("", value)
    values = objects_in(fields_of(inner).get("values"))
    if kind == "kvlistValue":
        return {str(each.get("key")): _any_value(each.get("value")) for each in values}
    return list(map(_any_value, values)) if kind == "arrayValue" else inner


def _from_parts(message: Fields) -> list[Fields]:
    """A span's message as chat messages. Each tool's result is one of its own."""
    own: Fields = {"role": message.get("role"), "content": message.get("content") or []}
    results = []
    for part in objects_in(message.get("parts")) if not own["content"] else ():
        if (kind := part.get("type")) == "tool_call":
            own.setdefault("tool_calls", []).append(part)
        elif kind == "tool_call_response":
            results.append(
                {"role": "tool", "tool_call_id": part.get("id"), "content": part.get("response", part.get("result"))}
            )
        elif kind == "reasoning":
            own["reasoning"] = part.get("content")
        else:
            own["content"].append({"type": kind, "text": part.get("content")})
    return results + [own] * (not results or bool(own["content"]))


def _is_span(record: Fields) -> bool:
    is_bare = any(key.startswith(("gen_ai.", "llm.input_messages")) for key in record)
    return is_bare or ("attributes" in record and not record.keys() & {"messages", "prompt", "text", "request"})


_LOGS: list[tuple[Callable[[Fields], bool], Callable[[Fields], Any]]] = [
    (
        lambda record: "input" in record and str(record.get("type")).lower() in {"generation", *_NOT_GENERATIONS},
        _langfuse,
    ),
    (lambda record: bool(record.keys() & {"call_type", "proxy_server_request"}), _litellm),
    (_is_span, _span),
]


class _SglangLog:
    """SGLang logs a chat request as it arrives, again once it is templated, and a third time with its answer."""

    def __init__(self) -> None:
        self._chats: deque[tuple[str, Any]] = deque()
        self._received: dict[str, tuple[str, Any]] = {}

    def take(self, where: str, record: Fields) -> Rows:
        request, rid = fields_of(record.get("obj")), str(record.get("rid"))
        if str(record["event"]).endswith("openai"):
            self._chats.append((where, {"request": request}))
        else:
            earlier = self._received.pop(rid, None) or (self._chats.popleft() if self._chats else None)
            row = self._templated(request) or (earlier[1] if earlier else NoRequest("its prompt is not logged whole"))
            if record["event"] == "request.finished":
                yield where, row | {"response": record.get("out")} if isinstance(row, dict) else row
            else:
                self._received[rid] = where, row
        if len(self._chats) + len(self._received) > _MOST_OPEN_REQUESTS:
            yield self._chats.popleft() if self._chats else self._received.pop(next(iter(self._received)))

    @staticmethod
    def _templated(request: Fields) -> Fields | None:
        """Below its highest level, SGLang cuts the middle out of a long text or list."""
        if is_ids(ids := request.get("input_ids")):
            return {"prompt_ids": ids}
        is_whole = isinstance(text := request.get("text"), str) and " ... " not in text[len(text) // 2 - 5 :][:10]
        return {"url": "/v1/completions", "prompt": text} if is_whole else None

    def unfinished(self) -> Rows:
        return chain(self._received.values(), self._chats)


def ordinary_rows(rows: Iterable[tuple[str, Any]]) -> Rows:
    sglang = _SglangLog()
    for where, row in rows:
        record = fields_of(row) if isinstance(row, dict) and len(row) <= MOST_KEYS else {}
        if str(record.get("event")).startswith("request.") and "obj" in record:
            yield from sglang.take(where, record)
        elif "resourcespans" in record:
            scopes = (
                scope for each in objects_in(record["resourcespans"]) for scope in objects_in(each.get("scopeSpans"))
            )
            yield from ((where, _span(fields_of(span))) for scope in scopes for span in objects_in(scope.get("spans")))
        else:
            yield where, next((unwrap(record) for fits, unwrap in _LOGS if fits(record)), row)
    yield from sglang.unfinished()
