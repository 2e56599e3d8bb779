"""What the hooks may change in torch, to compare before and after."""

import sys

NAMES = (
    *("has_triton", "has_triton_tma_device", "has_triton_stable_tma_api", "get_gpu_type"),
    *("_device_supports_tma", "_device_supports_tensor_descriptor", "tensor_is_aligned"),
    *("is_cudagraph_unsafe_fx_node", "use_triton_template", "use_catlass_template"),
    *("addmm_patterns_init", "compile_fx"),
)


def functions():
    """Each function of those names in each module of torch and torch_npu."""
    return {
        (module_name, name): function
        for module_name, module in list(sys.modules.items())
        if module_name.startswith(("torch.", "torch_npu."))
        for name in NAMES
        if callable(function := getattr(module, "__dict__", {}).get(name))
    }


def is_ours(function):
    code = getattr(function, "__code__", None)
    return code is not None and "npu_inductor_hooks" in code.co_filename


def patched():
    return {place for place, function in functions().items() if is_ours(function)}
