"""What the tokenizer files tell, where the models come with them."""

import json
from collections.abc import Iterator

from dspark_plugin.drafter import OWN_TARGET, Checkpoint, Finding
from dspark_plugin.support import read_text

_MAX_BYTES = 256 * 2**20


def check_tokenizers(drafter: Checkpoint, target: Checkpoint, mask_token_id: int) -> Iterator[Finding]:
    ours, theirs = _text_tokens(drafter), _text_tokens(target)
    if differing := sorted(token for token in ours.keys() & theirs.keys() if ours[token] != theirs[token]):
        first = differing[0]
        cause = (
            f"The tokenizers differ in {len(differing)} tokens: {first} is {ours[first]!r} to the drafter "
            f"and {theirs[first]!r} to the target"
        )
        yield Finding("fault", "tokenizer", cause, OWN_TARGET)
    if mask_token_id in theirs:
        cause = f"The mask token {mask_token_id} is {theirs[mask_token_id]!r}, which is ordinary text to the target"
        fix = "Set 'mask_token_id' to the special or unused token that it was trained with"
        yield Finding("warning", "mask token", cause, fix)


def _text_tokens(model: Checkpoint) -> dict[int, str]:
    """By id, less the added and reserved ones. Empty if there is no `tokenizer.json` that can be read."""
    try:
        if not (path := model.find("tokenizer.json")):
            return {}
        content = json.loads(read_text(path, _MAX_BYTES))
        vocabulary, added = content["model"]["vocab"], {token["id"] for token in content.get("added_tokens") or ()}
        if isinstance(vocabulary, list):  # a unigram model: pieces with their scores
            vocabulary = {piece: token for token, (piece, _) in enumerate(vocabulary)}
        reserved = {token for text, token in vocabulary.items() if len(text) > 4 and text[0] + text[-1] in ("<>", "[]")}
        return {token: text for text, token in vocabulary.items() if token not in added and token not in reserved}
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        return {}
