"""The fixed vocabularies. The command line reads them before it has loaded anything heavy."""

from typing import Literal

Policy = Literal["last", "first", "mean", "derived", "unspecified", "all"]
Site = Literal["residual", "final_norm"]
Ancestry = Literal["root", "unknown", "broken", "partial", "recorded"]
EdgeKind = Literal["declared", "turn", "mount", "derived", "mapped"]
MapMethod = Literal["ridge", "procrustes"]
MapReduction = Literal["mean", "rest", "last"]
Metric = Literal["cosine", "standardized", "dot"]
ConversationFilter = Literal["same", "other"]
PropositionKind = Literal[
    "fact",
    "realization",
    "insight",
    "concept",
    "decision",
    "obligation",
    "relationship",
    "unresolved_question",
]
MountMode = Literal["add", "replace"]
MountPositions = Literal["first", "all"]
PlanPositions = Literal["first", "all", "prefix"]
EngineKind = Literal["vllm", "torch"]
Placement = Literal["first", "all", "ordered", "prefix"]
CapturePolicy = Literal["last", "first", "mean", "all"]
CaptureSpan = Literal["prompt", "reply", "both"]
SelectBy = Literal["name", "conversation", "session", "source", "model", "metadata"]
Reduction = Literal["mean", "last", "first"]
RowMetric = Literal["cosine", "dot"]
Dtype = Literal["bfloat16", "float16", "float32", "float64"]
ExportFormat = Literal["sigcap", "gguf", "vllm-lens", "npy", "pt", "parquet", "arrow"]
LayerNumbering = Literal["block", "block-input", "hf", "repeng", "vllm", "cvector-generator"]

CONTROL_SESSION = "experiment control"
"""The session of the States that an experiment makes up, so that recall can pass them by."""
