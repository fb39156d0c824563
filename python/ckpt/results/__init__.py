"""What the calls return. The fields are those of the command's `--json`; `None` means not known."""

from .._records import Table
from ._check import Checked, Finding, Pickles, Report
from ._contents import Listed, Outline, OutlineValue
from ._convert import Conversion, Extraction, Written
from ._diff import Candidate, Diff, TensorChange, TensorType, ValueChange
from ._edit import Change, Edited, EditedFile, Recovery
from ._note import Note
from ._runs import Alarm, History, LayerHistory, Pruning, Run, Save
from ._scan import Scanned
from ._stats import Flag, Histogram, Stats
from ._summary import Architecture, Distribution, Summary, Totals, Training

__all__ = [
    "Alarm",
    "Architecture",
    "Candidate",
    "Change",
    "Checked",
    "Conversion",
    "Diff",
    "Distribution",
    "Edited",
    "EditedFile",
    "Extraction",
    "Finding",
    "Flag",
    "Histogram",
    "History",
    "LayerHistory",
    "Listed",
    "Note",
    "Outline",
    "OutlineValue",
    "Pickles",
    "Pruning",
    "Recovery",
    "Report",
    "Run",
    "Save",
    "Scanned",
    "Stats",
    "Summary",
    "Table",
    "TensorChange",
    "TensorType",
    "Totals",
    "Training",
    "ValueChange",
    "Written",
]

# Pickles should name them where users import them from.
for _name in __all__:
    globals()[_name].__module__ = __name__
