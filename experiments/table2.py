"""The paper's Table 2: ablations of both curriculums.

python -m experiments.table2 --clinical=clinical.csv --slides=slides/ --out=study
"""

from experiments.tables.paper_table import PaperTable
from experiments.tables.rows import FULL_MODEL, Row

TABLE = PaperTable(
    name="table2",
    title="Ablations of both curriculums",
    rows=[
        Row("no_mm", "C-I without MM, SG and HT", {"magnifications": 1}),
        Row("no_sg", "C-I without SG", {"saliency_guidance": False}),
        Row("no_ht", "C-I without HT", {"hierarchical_transfer": False}),
        Row("pt", "PT without MM", {"tile_features": "resnet34", "magnifications": 1}),
        Row("pt_mm", "PT with MM", {"tile_features": "resnet34"}),
        Row(
            "cox",
            "C-II without SB, CSA and TCL",
            {"soft_bag": False, "self_attention": False, "contrast": False},
        ),
        Row("sb", "C-II without CSA and TCL", {"self_attention": False, "contrast": False}),
        Row("sb_tcl", "C-II without CSA", {"self_attention": False}),
        Row("sb_csa", "C-II without TCL", {"contrast": False}),
        FULL_MODEL,
    ],
    paper_results={
        "no_mm": "0.676±0.031 0.696±0.055 0.662±0.021 0.659±0.032 0.640±0.038 0.680±0.046",
        "no_sg": "0.692±0.049 0.705±0.091 0.671±0.045 0.720±0.050 0.647±0.019 0.678±0.037",
        "no_ht": "0.707±0.033 0.714±0.061 0.699±0.019 0.721±0.018 0.654±0.016 0.700±0.043",
        "pt": "0.642±0.030 0.643±0.022 0.644±0.030 0.640±0.018 0.618±0.013 0.635±0.028",
        "pt_mm": "0.660±0.017 0.683±0.025 0.662±0.021 0.691±0.036 0.633±0.015 0.639±0.020",
        "cox": "0.651±0.020 0.697±0.040 0.653±0.028 0.680±0.022 0.621±0.023 0.630±0.029",
        "sb": "0.670±0.034 0.715±0.066 0.673±0.031 0.717±0.063 0.655±0.024 0.668±0.033",
        "sb_tcl": "0.709±0.025 0.729±0.063 0.693±0.033 0.736±0.029 0.669±0.017 0.696±0.030",
        "sb_csa": "0.678±0.031 0.721±0.047 0.680±0.046 0.731±0.044 0.659±0.031 0.680±0.063",
        "dcmil": "0.717±0.012 0.754±0.031 0.705±0.015 0.745±0.012 0.672±0.029 0.720±0.039",
    },
)

if __name__ == "__main__":
    TABLE.run_script()
