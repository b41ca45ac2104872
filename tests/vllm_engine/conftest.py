"""These tests run the real vLLM on the CPU back end, by default under graphs, many engines in this one process."""

import importlib.util
import logging
import os

import pytest

from tests.support import PRIVATE_ENV

if importlib.util.find_spec("vllm") is None:
    collect_ignore_glob = ["*"]
else:
    os.environ.update(PRIVATE_ENV, DSPARK_CPU="graphs", VLLM_ENABLE_V1_MULTIPROCESSING="0")
    os.environ.pop("DSPARK_PLUGIN", None)
    # As at any launch, the platform and the plugins load before the rest of vLLM.
    from vllm.platforms import current_platform
    from vllm.plugins import load_general_plugins

    current_platform.pre_register_and_update()
    load_general_plugins()


@pytest.fixture
def plugin_log():
    """The messages that the plugin logs during a test, but for its words of progress."""
    messages = []
    make_record = logging.getLogRecordFactory()

    # A handler would not last: the first engine in a process sets up logging afresh.
    def note(*args, **kwargs):
        record = make_record(*args, **kwargs)
        progress = str(record.msg).startswith(("DSpark times its", "DSpark checks each"))
        if (record.name or "").startswith(("vllm.dspark_plugin", "dspark_plugin")) and not progress:
            messages.append(record.getMessage())
        return record

    logging.setLogRecordFactory(note)
    yield messages
    logging.setLogRecordFactory(make_record)
