"""Asking a running vLLM or SGLang for token ids and log-probabilities. Text would hide where two answers part."""

import abc
from dataclasses import dataclass
from typing import Any

from dspark_plugin.support import InputError
from dspark_plugin.support.prompts import ApiRequest, Completion, Prompt, installed_engine, tokens_by_route
from dspark_plugin.support.servers import FIRST_SECONDS, Http

TOP = 5
# Stated, because a server fills in what is left out from the model's generation config.
_UNFILTERED = {"top_p": 1.0, "top_k": -1, "min_p": 0.0, "repetition_penalty": 1.0}


@dataclass(frozen=True)
class Scored:
    """One token of an answer, under the server's law for what follows the tokens before it."""

    token: int
    logprob: float
    top: dict[int, float]
    """The likeliest tokens, the best first."""

    @property
    def shortfall(self) -> float:
        return max(self.top.values()) - self.logprob


class Client(abc.ABC):
    def __init__(self, http: Http, model: dict[str, Any]) -> None:
        self._http, self.url = http, http.url
        self.model, self._root = str(model["id"]), str(model.get("root") or model["id"])
        self.max_length = int(model.get("max_model_len") or 2**31)

    @staticmethod
    def connect(url: str) -> "Client":
        with (http := Http(url)).reply("/v1/models", seconds=FIRST_SECONDS) as reply:
            model = reply["data"][0]
            return (_Sglang if model.get("owned_by") == "sglang" else _Vllm)(http, model)

    def encode(self, prompt: Prompt) -> list[int]:
        if isinstance(prompt, ApiRequest) and prompt.api != "chat":  # a server gives no tokens for those routes
            if not (engine := installed_engine()):
                raise InputError(
                    f"a prompt is for the route /v1/{prompt.api}. Run the audit where an engine is installed"
                )
            return tokens_by_route(prompt, "of the audit", engine, self._root)
        if isinstance(prompt, ApiRequest):
            return self._tokenize(prompt)
        if isinstance(prompt[0], int):
            return list(map(int, prompt))  # type: ignore[arg-type]
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        if isinstance(prompt, Completion):
            return self._tokenize({"prompt": prompt})
        try:
            return self._tokenize({"messages": messages})
        except InputError:
            if not isinstance(prompt, str):
                raise
            return self._tokenize({"prompt": prompt})  # it has no chat template

    def _tokenize(self, content: dict[str, Any]) -> list[int]:
        with self._http.reply("/tokenize", {"model": self.model, **content}) as reply:
            return list(map(int, reply["tokens"]))

    def verified_drafts(self) -> int | None:
        """So far, by the plugin's counter or else the engine's. None if the server does not say."""
        try:
            found = self._http.counters()
        except ValueError:  # no such route, or no metrics on it
            return None
        return found.get("dspark_verified_tokens_total", found.get("vllm:spec_decode_num_draft_tokens_total"))

    @abc.abstractmethod
    def generate(
        self, prompt: list[int], tokens: int, *, temperature: float, logprobs: bool = False
    ) -> tuple[list[int], list[float]]:
        """The answer and, if asked for, each of its tokens' log-probabilities."""

    @abc.abstractmethod
    def score(self, prompt: list[int], answer: list[int]) -> list[Scored]:
        """By one prefill, in which no draft has a part."""


class _Vllm(Client):
    def generate(
        self, prompt: list[int], tokens: int, *, temperature: float, logprobs: bool = False
    ) -> tuple[list[int], list[float]]:
        body = {"model": self.model, "prompt": prompt, "max_tokens": tokens, "temperature": temperature, **_UNFILTERED}
        body |= {"return_token_ids": True, "logprobs": 0 if logprobs else None}
        with self._http.reply("/v1/completions", body) as reply:
            choice = reply["choices"][0]
            return list(choice["token_ids"]), list(choice["logprobs"]["token_logprobs"]) if logprobs else []

    def score(self, prompt: list[int], answer: list[int]) -> list[Scored]:
        body = {"model": self.model, "prompt": prompt + answer, "max_tokens": 1, "prompt_logprobs": TOP}
        with self._http.reply("/v1/completions", body) as reply:
            scored = []
            for token, row in zip(answer, reply["choices"][0]["prompt_logprobs"][len(prompt) :], strict=True):
                logprobs = {int(each): float(entry["logprob"]) for each, entry in row.items()}
                # In an order that does not depend on which token was drawn, even among equals.
                top = sorted(logprobs, key=lambda each: (-logprobs[each], each))[:TOP]
                scored.append(Scored(token, logprobs[token], {each: logprobs[each] for each in top}))
            return scored


class _Sglang(Client):
    def __init__(self, http: Http, model: dict[str, Any]) -> None:
        super().__init__(http, model)
        self._accepted: list[int] = []

    def verified_drafts(self) -> int | None:
        """SGLang has no counter of its own. But its replies count the accepted ones, which were verified."""
        counted = super().verified_drafts()
        return sum(self._accepted) if counted is None else counted

    def generate(
        self, prompt: list[int], tokens: int, *, temperature: float, logprobs: bool = False
    ) -> tuple[list[int], list[float]]:
        params = {"max_new_tokens": tokens, "temperature": temperature, **_UNFILTERED}
        body = {"input_ids": prompt, "sampling_params": params, "return_logprob": logprobs}
        with self._http.reply("/generate", body) as reply:
            rounds_by_drafts = reply["meta_info"].get("spec_correct_drafts_histogram") or ()
            self._accepted.append(sum(drafts * rounds for drafts, rounds in enumerate(rounds_by_drafts)))
            rows = reply["meta_info"]["output_token_logprobs"] if logprobs else []
            return list(reply["output_ids"]), [float(row[0]) for row in rows]

    def score(self, prompt: list[int], answer: list[int]) -> list[Scored]:
        body = {"input_ids": prompt + answer, "sampling_params": {"max_new_tokens": 1}, "return_logprob": True}
        with self._http.reply(
            "/generate", body | {"logprob_start_len": len(prompt) - 1, "top_logprobs_num": TOP}
        ) as reply:
            own, top = (reply["meta_info"][f"input_{kind}_logprobs"][1:] for kind in ("token", "top"))
            return [
                Scored(token, float(row[0]), {each[1]: float(each[0]) for each in likeliest})
                for token, row, likeliest in zip(answer, own, top, strict=True)
            ]
