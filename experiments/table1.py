"""The paper's Table 1: DC-MIL and the comparison methods.

python -m experiments.table1 --clinical=clinical.csv --slides=slides/ --out=study
python -m experiments.table1 --cohorts=bags/ --out=study
"""

from experiments.tables.paper_table import PaperTable
from experiments.tables.rows import COMPARISON_ROWS, FULL_MODEL

TABLE = PaperTable(
    name="table1",
    title="DC-MIL and the comparison methods",
    rows=[*COMPARISON_ROWS, FULL_MODEL],
    paper_results={
        "wsisa": "0.641±0.027 0.673±0.037 0.661±0.022 0.700±0.071 0.639±0.018 0.651±0.043",
        "deepgraphsurv": "0.629±0.054 0.639±0.038 0.613±0.027 0.633±0.047 0.620±0.015 0.687±0.046",
        "mesonet": "0.643±0.039 0.684±0.052 0.629±0.022 0.667±0.042 0.630±0.021 0.648±0.052",
        "deepattnmisl": "0.683±0.025 0.654±0.045 0.672±0.027 0.676±0.019 0.642±0.020 0.661±0.076",
        "patchgcn": "0.650±0.013 0.562±0.010 0.565±0.024 0.630±0.061 0.571±0.041 0.542±0.027",
        "dcmil": "0.717±0.012 0.754±0.031 0.705±0.015 0.745±0.012 0.672±0.029 0.720±0.039",
    },
)

if __name__ == "__main__":
    TABLE.run_script()
