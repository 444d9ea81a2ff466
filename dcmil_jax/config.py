"""Every setting's name, type, default and help. Each is a flag and a keyword argument."""

import dataclasses
from pathlib import Path
from typing import Annotated, Any, Literal

from dcmil_jax.options import FRACTION, NON_NEGATIVE, POSITIVE, AcceptsObject, create_range
from dcmil_jax.registry import SURVIVAL_MODELS


@dataclasses.dataclass(frozen=True, kw_only=True)
class PathConfig:
    """Inputs and output."""

    clinical: Annotated[
        Path | Any,
        "Table of outcomes: CSV, TSV or Excel. Or a benchmark's directory of splits.",
        AcceptsObject("pandas.DataFrame"),
    ] = None
    slides: Annotated[Path | None, "A slide, or a directory that is searched for slides."] = None
    tiles: Annotated[Path | None, "A store of `dcmil tile`, or the authors' tiles."] = None
    features: Annotated[Path | None, "A directory with one feature file a slide."] = None
    model_dir: Annotated[Path | None, "The model/ directory of a study."] = None
    encoder: Annotated[
        Path | None, "The authors' Curriculum I checkpoint (.pth, .npz), or a directory of them."
    ] = None
    survival: Annotated[
        Path | None, "The authors' Curriculum II checkpoint (.pth, .npz), or a directory of them."
    ] = None
    runs: Annotated[
        tuple[Path, ...],
        "Studies' output directories, or other tools' tables of patient_id,fold,risk.",
    ] = ()
    out: Annotated[Path, "Output directory."] = Path("out")
    dry_run: Annotated[
        bool, "Print the stages, disk, memory and estimated time, and write nothing."
    ] = False

    def get_source_flag(self) -> str:
        """Returns the name of the flag that holds the images or their features."""
        return "features" if self.features else "tiles" if self.tiles else "slides"


@dataclasses.dataclass(frozen=True, kw_only=True)
class ComponentConfig:
    """Survival model and encoder. A saved model needs these again only if they are your own."""

    model: Annotated[
        str | Any,
        f"The survival model: {', '.join(SURVIVAL_MODELS)}, or package.module:Name. Each has its "
        "own defaults for training.",
        AcceptsObject("SurvivalModel"),
    ] = "dcmil"
    tile_features: Annotated[
        str | Any,
        "A frozen encoder in place of Curriculum I: a ViT (OWNER/NAME on the Hugging Face hub, "
        "or a directory), resnet18, resnet34 or resnet50 (ImageNet), a .safetensors or .pth file "
        "of a ResNet, pixels, package.module:Name, or none.",
        AcceptsObject("Encoder"),
    ] = None


@dataclasses.dataclass(frozen=True, kw_only=True)
class CohortConfig:
    """Reading the clinical table."""

    id_column: Annotated[str | None, "Column of patient ids. Default: found by name."] = None
    time_column: Annotated[
        str | None, "Column of follow-up times, or of last-contact dates. Default: found by name."
    ] = None
    time_unit: Annotated[
        Literal["days", "weeks", "months", "years"] | None,
        "Unit of the times. Default: from the name.",
    ] = None
    start_column: Annotated[
        str | None, "Column of the dates on which follow-up starts. Default: found by name."
    ] = None
    death_column: Annotated[
        str | None, "Column of times or dates of death, or none. Default: found by name."
    ] = None
    event_column: Annotated[str | None, "Column of vital status. Default: found by name."] = None
    event_value: Annotated[
        tuple[str, ...], "The statuses that mean an event, as in 2. Any other is censored."
    ] = ()
    competing_value: Annotated[
        tuple[str, ...],
        "The censored statuses that mean a death from another cause, for cumulative incidence. "
        "Default: for DSS and PFI, from the table's overall survival.",
    ] = ()
    endpoint: Annotated[
        Literal["OS", "DSS", "PFI"] | None,
        "Overall, disease-specific or progression-free survival. Default: what the columns hold, "
        "and OS if there are several.",
    ] = None
    site_column: Annotated[
        str | None, "Column naming each patient's hospital. Default: the TCGA barcode's site."
    ] = None
    strata: Annotated[
        str | None,
        "Column of groups, such as cancers or trial arms. Risk sets, baseline hazards and "
        "comparable pairs stay within each.",
    ] = None
    where: Annotated[
        tuple[str, ...],
        "Keep only matching patients, as in 'type=COAD|READ,hospital!=AA,age>=50,stage<IV'. A "
        "missing value matches no clause.",
    ] = ()
    horizon_years: Annotated[
        float, "Horizon of the risk labels, the AUC and calibration. A year is 365 days.", POSITIVE
    ] = 3.0
    all_slide_types: Annotated[
        bool, "Keep TCGA slides of normal tissue, recurrences and metastases, and frozen sections."
    ] = False

    @property
    def horizon_days(self) -> float:
        return 365 * self.horizon_years


@dataclasses.dataclass(frozen=True, kw_only=True)
class SplitConfig:
    """Cross-validation."""

    folds: Annotated[
        int, "Folds, by patient and stratified by risk label.", create_range(2, 100)
    ] = 5
    repeats: Annotated[int, "Repetitions of the cross-validation on new folds.", POSITIVE] = 1
    group_by_site: Annotated[bool, "Keep each hospital's patients in one test fold."] = False
    splits: Annotated[
        Path | None, "The folds: a table of patient_id,fold,role, or a benchmark's split files."
    ] = None
    protocol: Annotated[
        Literal["nested", "fixed_epochs", "paper"],
        "Pick checkpoints on validation patients; or train on those too and keep the last epoch; "
        "or (paper: optimistic) pick on the reported fold.",
    ] = "nested"
    seed: Annotated[int, "Seed of the folds, and the default of --weight_seed.", NON_NEGATIVE] = 0


@dataclasses.dataclass(frozen=True, kw_only=True)
class ExperimentConfig:
    """Transfer, sweeps, seeds, job arrays and repetition."""

    start_from: Annotated[
        Path | None,
        "A model of the same features, from which Curriculum II starts. Its training patients are "
        "excluded.",
    ] = None
    sweep: Annotated[
        tuple[str, ...],
        "A grid of Curriculum II's settings, as in learning_rate=1e-4|3e-4,soft_bag_size=3|5. "
        "Each fold chooses on its validation patients.",
    ] = ()
    weight_seed: Annotated[
        int | None, "Seed of the weights and all sampling. Default: --seed.", NON_NEGATIVE
    ] = None
    fold: Annotated[
        int | None,
        "Train only this fold, from 0. Such jobs may share --out, and the command without --fold "
        "then writes the report.",
        NON_NEGATIVE,
    ] = None
    config: Annotated[
        Path | None, "The config.json of a study to repeat. Other flags override it."
    ] = None


@dataclasses.dataclass(frozen=True, kw_only=True)
class TileConfig:
    """Tiles. A model records these and applies them to new slides."""

    mpp: Annotated[float, "Micrometres a pixel at the finest magnification.", POSITIVE] = 0.5
    tile_px: Annotated[
        int, "Side of a tile at the finest magnification.", create_range(16, 4096)
    ] = 512
    magnifications: Annotated[
        int, "Magnifications (S), each half the next. 1 is the ablation of MM.", create_range(1, 4)
    ] = 3
    min_tissue: Annotated[float, "Minimum fraction of tissue in a tile.", FRACTION] = 0.3
    jpeg_quality: Annotated[int, "JPEG quality of the stored tiles.", create_range(1, 100)] = 90


@dataclasses.dataclass(frozen=True, kw_only=True)
class SlideConfig:
    """Reading slides."""

    slide_mpp: Annotated[
        str | None,
        "Micrometres a pixel: a number for slides that record none, or a table of slide_id,mpp, "
        "which also overrides a wrong record.",
    ] = None
    regions: Annotated[
        Path | None, "Directory of QuPath GeoJSON files, one a slide. Only those regions are tiled."
    ] = None
    reference_image: Annotated[
        Path | None, "Match each tile's histogram to this image. Imported encoders need it."
    ] = None


@dataclasses.dataclass(frozen=True, kw_only=True)
class EncoderConfig:
    """Curriculum I: the encoder."""

    width: Annotated[
        int,
        "Stem channels. 64 is ResNet-18, and every encoder layer scales with it.",
        create_range(2, 512),
    ] = 64
    instance_size: Annotated[int, "Tiles in an instance.", POSITIVE] = 20
    saliency_guidance: Annotated[
        bool, "The coarser branch's CAM weights each tile's feature map (SG)."
    ] = True
    mask_pixels: Annotated[bool, "As in the paper, that CAM multiplies the pixels instead."] = False
    hierarchical_transfer: Annotated[
        bool, "Start each branch from the one before, and anchor it there (HT)."
    ] = True


@dataclasses.dataclass(frozen=True, kw_only=True)
class EncoderTrainingConfig:
    """Curriculum I: training. A list has one value a branch, and its last value repeats."""

    encoder_epochs: Annotated[tuple[int, ...], "Epochs.", POSITIVE] = (12,)
    encoder_learning_rate: Annotated[tuple[float, ...], "AdamW's peak rate.", POSITIVE] = (1e-3,)
    encoder_batch_size: Annotated[
        tuple[int, ...],
        "Instances a batch. Default: 32,16, halved until a step fits a T4 (32,16,8 at full size).",
        create_range(2),
    ] = ()
    encoder_weight_decay: Annotated[float, "AdamW's weight decay.", NON_NEGATIVE] = 0.2
    encoder_schedule: Annotated[
        Literal["cosine", "constant"], "Warm up and then decay the rate, or hold it."
    ] = "cosine"
    encoder_selection: Annotated[
        Literal["loss", "accuracy"], "The validation measure that picks each branch's epoch."
    ] = "loss"
    anchor_weight: Annotated[float, "Weight of the anchor loss (beta_omega).", NON_NEGATIVE] = 1e-5
    freeze_layers: Annotated[
        bool, "As in the authors' code, freeze all inherited layers but the last."
    ] = False
    train_whole_module: Annotated[
        bool, "With --freeze_layers, branch 2 still trains all of module 1, as in the paper."
    ] = False
    refit_classifier: Annotated[
        bool, "Fit the last classifier anew on the finished features. Only heatmaps change."
    ] = True
    augment: Annotated[bool, "Flip and rotate the training tiles."] = True
    stain_jitter: Annotated[
        float, "Largest random change in the log optical density of each colour.", FRACTION
    ] = 0.5


@dataclasses.dataclass(frozen=True, kw_only=True)
class SurvivalConfig:
    """Curriculum II: the survival model."""

    soft_bag: Annotated[bool, "Keep each bag's best instances (SB), and not their mean."] = True
    soft_bag_size: Annotated[int, "Instances kept from each bag (N_B).", create_range(1, 64)] = 3
    self_attention: Annotated[bool, "Constrained self-attention on the soft bag (CSA)."] = True
    contrast: Annotated[bool, "The two-tier contrastive loss (TCL)."] = True
    mean_path: Annotated[bool, "Add a linear term of the whole bag's mean to the risk."] = True


@dataclasses.dataclass(frozen=True, kw_only=True)
class SurvivalTrainingConfig:
    """Curriculum II: training."""

    epochs: Annotated[int, "Epochs.", POSITIVE] = 20
    optimizer: Annotated[Literal["adamw", "sgd"], "AdamW, or SGD with momentum 0.9."] = "adamw"
    learning_rate: Annotated[float, "Learning rate.", POSITIVE] = 3e-4
    weight_decay: Annotated[float, "Weight decay.", NON_NEGATIVE] = 0.01
    batch_size: Annotated[int, "Patients a batch. The Cox loss needs two.", create_range(2)] = 16
    sub_bag_size: Annotated[
        int, "Minimum instances that a training step samples from a bag. 0 is all.", NON_NEGATIVE
    ] = 16
    sub_bag_share: Annotated[float, "Fraction of a larger bag that a step samples.", FRACTION] = (
        0.25
    )
    max_bag_size: Annotated[
        int,
        "Training reduces a larger bag to a fixed sample of this many instances. 0 is all. "
        "Risks always use all.",
        NON_NEGATIVE,
    ] = 1024
    contrast_weight: Annotated[float, "Weight of the contrastive loss.", NON_NEGATIVE] = 0.02
    sparsity_weight: Annotated[float, "Weight of the L1 loss (beta_s).", NON_NEGATIVE] = 1e-3
    ties: Annotated[Literal["efron", "breslow"], "The Cox loss's rule for tied times."] = "efron"
    rotations: Annotated[
        int,
        "Validation splits a fold, whose models are averaged. The paper's protocol has 1.",
        create_range(1, 4),
    ] = 4
    ensemble_size: Annotated[int, "Models for each rotation, with distinct seeds.", POSITIVE] = 1


@dataclasses.dataclass(frozen=True, kw_only=True)
class ReportConfig:
    """Statistics and report."""

    covariates: Annotated[
        tuple[str, ...], "Columns to adjust for and to combine with the images, as in age,stage."
    ] = ()
    subgroups: Annotated[
        tuple[str, ...], "Columns whose groups get their own C-index and hazard ratio."
    ] = ()
    categorical: Annotated[
        tuple[str, ...], "Those covariates and subgroups whose numbers are categories."
    ] = ()
    merge_levels: Annotated[
        tuple[str, ...], "Levels to treat as one, as in stage=I|II,stage=III|IV."
    ] = ()


@dataclasses.dataclass(frozen=True, kw_only=True)
class PredictionConfig:
    """Using a trained model."""

    new_patients: Annotated[
        bool, "These are other people than the model's patients, even where the ids are the same."
    ] = False
    recalibrate: Annotated[
        bool, "Also write model/: the same model, with its probabilities refitted to --clinical."
    ] = False


@dataclasses.dataclass(frozen=True, kw_only=True)
class RuntimeConfig:
    """Hardware."""

    precision: Annotated[
        Literal["auto", "float32", "bfloat16", "float16"],
        "The encoder's dtype. auto is bfloat16 where the device has it, float16 on a T4 or V100, "
        "and float32 on CPU.",
    ] = "auto"
    feed: Annotated[
        Literal["auto", "tfdata", "threads"],
        "The tile decoder. auto is tf.data where TensorFlow imports.",
    ] = "auto"
    threads: Annotated[
        int | None, "Threads that read and decode. Default: one a core.", POSITIVE
    ] = None
    cache_gb: Annotated[
        float | None,
        "Device memory for decoded tiles or for bags. Default: a quarter of it. "
        "The training step's memory comes first.",
        NON_NEGATIVE,
    ] = None
    encode_batch_size: Annotated[
        int | None, "Tiles encoded at once on a device. Default: by device and tile size.", POSITIVE
    ] = None
    distributed: Annotated[
        bool, "Join the other processes of a Slurm job or TPU pod, or those of --coordinator."
    ] = False
    coordinator: Annotated[str | None, "host:port of process 0, for a manually started job."] = None
    processes: Annotated[int | None, "Processes that connect to --coordinator.", POSITIVE] = None
    process_index: Annotated[int | None, "This process's index, from 0.", NON_NEGATIVE] = None
