from . import evaluation as evaluation
from . import geometry as geometry
from . import layers as layers
from . import ops as ops
from . import pnp as pnp
from .api.comparison import compare_evaluations as compare_evaluations
from .api.conversion import export_model as export_model
from .api.conversion import import_weights as import_weights
from .api.datasets import check_dataset as check_dataset
from .api.datasets import prepare_dataset as prepare_dataset
from .api.demo import run_demo as run_demo
from .api.evaluation import evaluate_run as evaluate_run
from .api.features import draw_feature_maps as draw_feature_maps
from .api.labeling import label_images as label_images
from .api.onboarding import onboard_meshes as onboard_meshes
from .api.prediction import predict_files as predict_files
from .api.preview import preview_inputs as preview_inputs
from .api.scoring import score_results as score_results
from .api.sweep import run_sweep as run_sweep
from .api.tracking import track_files as track_files
from .api.training import train_model as train_model
from .runs.loading import load as load
from .types import Pose as Pose
from .types import Prediction as Prediction
from .types import TrainingInterruptedError as TrainingInterruptedError
from .types import UserError as UserError

__version__: str
