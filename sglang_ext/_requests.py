"""For the commands, which run this as a program: from a request to its tokens, by SGLang's own handlers."""

import asyncio
from types import SimpleNamespace
from typing import Any

from dspark_plugin.support.prompts import Api, Convert, serve_conversions


def _load(target: str, revision: str | None) -> Convert:
    from sglang.srt.plugins import load_plugins

    load_plugins()
    from sglang.srt.entrypoints.anthropic.protocol import AnthropicMessagesRequest
    from sglang.srt.entrypoints.anthropic.serving import AnthropicServing
    from sglang.srt.entrypoints.openai.protocol import ChatCompletionRequest, ResponsesRequest
    from sglang.srt.entrypoints.openai.serving_chat import OpenAIServingChat
    from sglang.srt.entrypoints.openai.serving_responses import OpenAIServingResponses
    from sglang.srt.parser.template_manager import TemplateManager

    manager, templates = _tokenizer_manager(target, revision), TemplateManager()
    templates.initialize_templates(manager, target)
    chat, responses = OpenAIServingChat(manager, templates), OpenAIServingResponses(manager, templates)
    anthropic = AnthropicServing(chat)

    def convert(api: Api, body: dict[str, Any]) -> list[int]:
        body = body | {"model": target}
        if api == "responses":
            prompt = asyncio.run(responses._make_request(ResponsesRequest(**body), None, manager.tokenizer))[2][0]
        else:
            if api == "messages":
                request = anthropic._convert_to_chat_completion_request(
                    AnthropicMessagesRequest(**body, max_tokens=2**20)
                )
            else:
                request = ChatCompletionRequest(**body)
            converted, _ = chat._convert_to_internal_request(request)
            prompt = converted.input_ids or converted.text
        return manager.tokenizer.encode(prompt) if isinstance(prompt, str) else list(prompt)

    return convert


def _tokenizer_manager(target: str, revision: str | None) -> Any:
    """The parts of one that the handlers read. A real one would open sockets and wait for a scheduler."""
    from sglang.srt.configs.model_config import ModelConfig
    from sglang.srt.hf_transformers import get_tokenizer
    from sglang.srt.runtime_context import get_context, publish
    from sglang.srt.server_args import ServerArgs

    publish(args := ServerArgs(model_path=target, revision=revision), role="tokenizer")
    return SimpleNamespace(
        server_args=args,
        model_path=target,
        served_model_name=target,
        model_config=ModelConfig.from_server_args(args),
        tokenizer=get_tokenizer(target, revision=revision),
        processor=None,
        mm_processor=None,
        config_value=get_context().config_leaf,
    )


if __name__ == "__main__":
    serve_conversions(_load)
