"""DL4J's model files.

Reading goes through `contents` (the zip), `legacy` (old JSON to current), `document`, `stages` and `reader`; writing
through `writer`. Both use the tables in `layers`, `vertices`, `training` and `functions`, in the terms of `schema`.
`sidecar` and `descriptions` keep what DL4J's JSON cannot say.
"""

from flatgrad.formats.dl4j.disagreements import differences
from flatgrad.formats.dl4j.loading import load
from flatgrad.formats.dl4j.overview import LayerInfo, ModelInfo, describe
from flatgrad.formats.dl4j.saving import save

__all__ = ["LayerInfo", "ModelInfo", "describe", "differences", "load", "save"]
