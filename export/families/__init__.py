"""The supported architectures, by the `model_type` of their config."""

from moeforge.export.families.granite_moe import GRANITE_MOE
from moeforge.export.families.llama import LLAMA
from moeforge.export.families.mistral import MINISTRAL, MISTRAL, MIXTRAL
from moeforge.export.families.olmoe import OLMOE
from moeforge.export.families.qwen_moe import QWEN2_MOE, QWEN3_MOE

FAMILIES = {
    "granitemoe": GRANITE_MOE,
    "llama": LLAMA,
    "ministral": MINISTRAL,
    "mistral": MISTRAL,
    "mixtral": MIXTRAL,
    "olmoe": OLMOE,
    "qwen2_moe": QWEN2_MOE,
    "qwen3_moe": QWEN3_MOE,
}
