"""Files and errors. Nothing here or below knows of DSpark."""

from ._errors import EngineError, InputError, describe, first_sentence, shortened
from ._files import (
    MAX_BYTES,
    check_depth,
    make_folder,
    parse_object,
    read_bytes,
    read_lines,
    read_object,
    read_text,
    remove_stale_parts,
    validate,
    without_header,
    write_bytes,
    write_object,
    writing,
)

CONTROL_ROUTE = "/v1/dspark/options"
"""Under `/v1`, which vLLM guards with its API key."""
