"""Which of ONNX Runtime's session options a tenant may set. The others are the card's, or name the host's files."""

from __future__ import annotations

ATTRIBUTES = ("enable_mem_pattern", "enable_mem_reuse", "use_deterministic_compute", "execution_order")
_ENTRIES = (
    *("optimization.", "mlas.", "session.qdq", "session.function_expansion_", "session.x64quantprecision"),
    *("session.disable_prepacking", "session.disable_quant_qdq", "session.disable_double_qdq_remover"),
    *("session.disable_qdq_constant_folding", "session.disable_aot_function_inlining"),
    *("session.disable_cpu_ep_fallback", "session.enable_quant_qdq_cleanup", "session.enable_dq_matmulnbits_fusion"),
    *("session.strict_shape_type_inference", "session.allow_released_opsets_only", "session.load_model_format"),
    *("session.graph_optimizations_loop_level", "session.gqa_value_layout"),
)


def is_tenants(entry: str) -> bool:
    return entry.startswith(_ENTRIES)
