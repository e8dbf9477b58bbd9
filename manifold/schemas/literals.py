"""The fixed sets of choices, as `Literal` types.

The command line imports this module at start-up, so it must stay light.
"""

from typing import Literal

Policy = Literal["last", "first", "mean", "derived", "unspecified", "all"]
"""Which token positions a State's tensor stands for. `all` is a trace."""
Site = Literal["residual", "final_norm"]
"""Where in the model a State was read."""
Uncertainty = Literal["thinned", "drafts", "extra_rows", "unchecked"]
"""Why a State's rows may not be those of the tokens that they stand for."""
Ancestry = Literal["root", "unknown", "broken", "partial", "recorded"]
"""How much of a State's lineage is recorded. `root` and `recorded` are complete."""
EdgeKind = Literal["declared", "turn", "mount", "derived", "mapped", "recalled"]
MapMethod = Literal["ridge", "procrustes"]
MapReduction = Literal["mean", "rest", "last"]
Metric = Literal["cosine", "standardized", "dot"]
"""How a search scores.

`standardized` is the cosine after z-scoring each dimension over the whole space, whatever the
filters. It needs 20 States, leaves out what experiments made, and moves as the space grows.
"""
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
"""The positions that vLLM can write to."""
PlanPositions = Literal["first", "all", "prefix"]
"""The positions that a recall plan can name."""
EngineKind = Literal["vllm", "torch"]
Placement = Literal["first", "all", "ordered", "prefix"]
"""The positions that a mount can write to, on any engine."""
DeliveryMode = Literal["state", "text"]
"""How recalled passages reach a model."""
CapturePolicy = Literal["last", "first", "mean", "all"]
CaptureSpan = Literal["prompt", "reply", "both"]
"""The part of an exchange that a capture covers."""
SelectBy = Literal["name", "conversation", "session", "source", "model", "metadata", "experiment"]
"""What a selection can match States by."""
Reduction = Literal["mean", "last", "first"]
"""How a trace's rows are reduced to one."""
RowMetric = Literal["cosine", "dot"]
"""The metrics of a search among the rows of traces."""
Dtype = Literal["bfloat16", "float16", "float32", "float64"]
ExportFormat = Literal["sigcap", "gguf", "vllm-lens", "npy", "pt", "parquet", "arrow"]
LayerNumbering = Literal["block", "block-input", "hf", "repeng", "vllm", "cvector-generator"]
"""The conventions by which other tools number layers."""

CONTROL_SESSION = "experiment control"
"""The session of the States that an experiment makes up."""
MEMORY_TIER = "memory"
"""The tier of a memory trace, which is a request's second capture and never stands for it."""
