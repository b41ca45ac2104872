"""For the commands, which run this as a program: from a request to its tokens, by vLLM's own renderer."""

import asyncio
import inspect
from typing import Any

from dspark_plugin.support.prompts import Api, Convert, serve_conversions


def _load(target: str, revision: str | None) -> Convert:
    from vllm.config import ModelConfig, VllmConfig
    from vllm.entrypoints.anthropic.protocol import AnthropicMessagesRequest
    from vllm.entrypoints.anthropic.serving import AnthropicServingMessages
    from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
    from vllm.entrypoints.openai.responses.protocol import ResponsesRequest
    from vllm.renderers import renderer_from_config
    from vllm.renderers.online_renderer import OnlineRenderer

    model = ModelConfig(model=target, revision=revision, tokenizer_revision=revision, enforce_eager=True)
    model.quantization = None  # no kernel will run, as in vLLM's own server that only renders
    settings: dict[str, Any] = {"request_logger": None, "enable_auto_tools": True}
    if "chat_template" in inspect.signature(OnlineRenderer).parameters:  # vLLM 0.35
        settings |= {"chat_template": None, "chat_template_content_format": "auto"}
    online = OnlineRenderer(model, renderer_from_config(VllmConfig(model_config=model)), **settings)
    merges_system = AnthropicServingMessages._should_merge_inline_system(online)
    model.max_model_len = 2**31 - 1  # the command decides what to do with a prompt that is too long
    loop = asyncio.new_event_loop()

    def convert(api: Api, body: dict[str, Any]) -> list[int]:
        body = body | {"model": target}
        if api == "responses":
            rendered = loop.run_until_complete(online.render_responses(ResponsesRequest(**body)))
            return _checked(rendered).engine_input["prompt_token_ids"]
        if api == "messages":
            given = AnthropicMessagesRequest(**body, max_tokens=2**20)
            request = AnthropicServingMessages.to_chat_completion_request(given, merge_inline_system=merges_system)
        else:
            request = ChatCompletionRequest(**body)
        if request.tool_choice not in (None, "none"):  # any other choice needs a parser, and shows the same tools
            request = request.model_copy(update={"tool_choice": "auto"})
        return _checked(loop.run_until_complete(online.render_chat(request)))[1][0]["prompt_token_ids"]

    return convert


def _checked(rendered: Any) -> Any:
    if error := getattr(rendered, "error", None):
        raise ValueError(error.message)
    return rendered


if __name__ == "__main__":
    serve_conversions(_load)
