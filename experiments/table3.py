"""The paper's Table 3: soft-bag sizes and magnifications.

python -m experiments.table3 --clinical=clinical.csv --slides=slides/ --out=study
"""

from experiments.tables.paper_table import PaperTable
from experiments.tables.rows import FULL_MODEL, Row

TABLE = PaperTable(
    name="table3",
    title="Soft-bag sizes and magnifications",
    rows=[
        *(Row(f"nb{size}", f"N_B = {size}", {"soft_bag_size": size}) for size in range(1, 6)),
        *(Row(f"s{count}", f"S = {count}", {"magnifications": count}) for count in range(1, 5)),
        FULL_MODEL,
    ],
    paper_results={
        "nb1": "0.660 0.631 0.648",
        "nb2": "0.679 0.691 0.657",
        "nb3": "0.717 0.705 0.672",
        "nb4": "0.671 0.704 0.686",
        "nb5": "0.705 0.705 0.667",
        "s1": "0.663 0.667 0.628",
        "s2": "0.700 0.686 0.645",
        "s3": "0.708 0.703 0.658",
        "s4": "0.703 0.697 0.650",
    },
)

if __name__ == "__main__":
    TABLE.run_script()
