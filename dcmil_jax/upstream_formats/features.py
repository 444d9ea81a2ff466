"""The DC-MIL authors' feature files: `inst_fold_K/<patient>.pt`, with 770 columns."""

import dataclasses

from dcmil_jax.bags.feature_files import FeatureFile, Provenance

FOLD_DIRECTORY_PREFIX = "inst_fold_"
_FEATURE_DIM = 768
# The last two columns derive from the encoder's predictions and the patient's label.
_LABEL_COLUMN_COUNT = 2


def convert_feature_file(file: FeatureFile) -> FeatureFile:
    """Drops the label columns of a file that the authors' code wrote. Returns any other as is.

    Their encoder was fitted to the outcomes of one fold, which the file does not record.
    """
    is_upstream_file = (
        file.path.suffix.lower() == ".pt"
        and file.instance_count > 0
        and file.feature_dim == _FEATURE_DIM + _LABEL_COLUMN_COUNT
    )
    if not is_upstream_file:
        return file
    return dataclasses.replace(
        file,
        feature_dim=_FEATURE_DIM,
        ignored_column_count=_LABEL_COLUMN_COUNT,
        provenance=Provenance(outcome_exposure="unknown"),
    )
