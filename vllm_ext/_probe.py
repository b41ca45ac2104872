"""For `dspark doctor`, which runs this as a program: how the hooks fit the installed vLLM, as a line of JSON."""

from dspark_plugin.runtime import hooks_in, print_fit, supported
from vllm_ext._entry import DOORS, HOOKED_MODULES

if __name__ == "__main__":
    from vllm.platforms import current_platform

    current_platform.pre_register_and_update()
    print_fit(hooks_in(DOORS, *HOOKED_MODULES), supported("vllm"))
