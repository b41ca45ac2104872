"""For `dspark doctor`, which runs this as a program: how the hooks fit the installed SGLang, as a line of JSON."""

from dspark_plugin.runtime import hooks_in, print_fit, supported
from sglang_ext._entry import DOORS, PACKAGES, STEPWISE_PACKAGE

if __name__ == "__main__":
    from sglang.srt.plugins import load_plugins

    load_plugins()
    print_fit(hooks_in(*DOORS, *PACKAGES, STEPWISE_PACKAGE), supported("sglang"))
