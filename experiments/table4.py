"""The paper's Table 4: weights of the anchor loss and the L1 loss.

python -m experiments.table4 --clinical=clinical.csv --slides=slides/ --out=study
"""

from experiments.tables.paper_table import PaperTable
from experiments.tables.rows import FULL_MODEL, Row

TABLE = PaperTable(
    name="table4",
    title="Weights of the anchor loss and the L1 loss",
    rows=[
        *(
            Row(f"omega_{beta}", f"beta_omega = {beta}", {"anchor_weight": beta})
            for beta in ("2e-4", "5e-5", "1e-5", "2e-6")
        ),
        *(
            Row(f"s_{beta}", f"beta_s = {beta}", {"sparsity_weight": beta})
            for beta in ("2e-2", "5e-3", "1e-3", "2e-4")
        ),
        FULL_MODEL,
    ],
    paper_results={
        "omega_2e-4": "0.703 0.692 0.669",
        "omega_5e-5": "0.711 0.696 0.672",
        "omega_1e-5": "0.709 0.695 0.672",
        "omega_2e-6": "0.706 0.691 0.671",
        "s_2e-2": "0.700 0.689 0.667",
        "s_5e-3": "0.708 0.692 0.672",
        "s_1e-3": "0.709 0.695 0.672",
        "s_2e-4": "0.708 0.686 0.670",
    },
)

if __name__ == "__main__":
    TABLE.run_script()
