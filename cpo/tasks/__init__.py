"""The seven tasks, one row each."""

from dataclasses import dataclass

from cpo.tasks.base import DETECTORS as DETECTORS
from cpo.tasks.base import Task as Task
from cpo.tasks.maps import Canny, Depth, Hed, Lineart
from cpo.tasks.pose import Pose
from cpo.tasks.segmentation import Ade20k, CocoStuff


@dataclass(frozen=True, kw_only=True)
class TaskRow:
    """A task's defaults: its models, its data and its row of Table 9."""

    kind: type[Task]  # Reads, detects, draws and scores the condition.
    paper: str = ""  # The task of the paper that this row was written for.
    plain: str = ""  # The original ControlNet, for SD1.5.
    start: str = ""  # Where CPO starts: ControlNet++ if there is one.
    released: str = ""  # The authors' CPO checkpoint.
    triplets: str = ""  # The authors' curated data.
    source_data: str = "limingcv/MultiGen-20M_train"
    evaluation_data: str = "limingcv/MultiGen-20M_canny_eval"
    detector: str = "default"
    judge: str = "default"
    reward_model: str = ""  # With its weight: Table 2 of the ControlNet++ supplement.
    reward_weight: float = 1.0
    lr: float = 1e-8  # From here on: Table 9, whose most common values are the defaults.
    reg_weight: float = 0.05
    margin: float = 0.01
    steps: int = 10_000
    batch_size: int = 256


MULTIGEN_TRIPLETS = "ucfzl/MultiGen_Reward_DPO_cond"
YOLO = "Ultralytics/YOLO11/yolo11x-pose.pt"
KORNIA = "kornia:0.1,0.2"
HED = "lllyasviel/Annotators/ControlNetHED.pth"
LINEART = "spaces/awacke1/Image-to-Line-Drawings/model.pth"
PLUS_PLUS = "limingcv/reward_controlnet/checkpoints"

# fmt: off
TASKS = {
    "pose": TaskRow(
        kind=Pose,
        paper="pose",
        plain="lllyasviel/control_v11p_sd15_openpose",
        start="lllyasviel/control_v11p_sd15_openpose",
        released="ucfzl/ControlNet_Pose_CPO",
        source_data="limingcv/Captioned_COCOPose",
        evaluation_data="limingcv/Captioned_COCOPose",
        triplets="ucfzl/Pose_Reward_DPO_cond",
        detector=YOLO, judge=YOLO, reward_model="", reward_weight=0.0,
        lr=1e-7, reg_weight=0.1, margin=0.01, steps=20_000, batch_size=16,
    ),
    "ade20k": TaskRow(
        kind=Ade20k,
        paper="ade20k",
        plain="lllyasviel/control_v11p_sd15_seg",
        start=f"{PLUS_PLUS}/ade20k_reward-model-UperNet-R50/checkpoint-5000/controlnet",
        released="ucfzl/ControlNet_segmentation_ADE20K_CPO",
        source_data="limingcv/Captioned_ADE20K",
        evaluation_data="limingcv/Captioned_ADE20K",
        triplets="ucfzl/Segmentation_Reward_DPO_cond",
        detector="openmmlab/upernet-swin-large",
        judge="facebook/mask2former-swin-large-ade-semantic",
        reward_model="openmmlab/upernet-convnext-tiny", reward_weight=0.5,
        lr=1e-8, reg_weight=0.05, margin=0.01, steps=10_000, batch_size=16,
    ),
    "cocostuff": TaskRow(
        kind=CocoStuff,
        paper="cocostuff",
        plain="lllyasviel/control_v11p_sd15_seg",
        start=f"{PLUS_PLUS}/cocostuff/reward_5k",
        released="ucfzl/ControlNet_segmentation_COCOStuff_CPO",
        source_data="limingcv/Captioned_COCOStuff",
        evaluation_data="limingcv/Captioned_COCOStuff",
        triplets="ucfzl/COCOstuff",
        detector="facebook/maskformer-swin-large-coco",
        judge="auto",  # By the classes that the data has.
        reward_model="facebook/maskformer-swin-tiny-coco", reward_weight=0.5,
        lr=1e-8, reg_weight=0.05, margin=0.005, steps=10_000, batch_size=16,
    ),
    "canny": TaskRow(
        kind=Canny,
        paper="canny",
        plain="lllyasviel/control_v11p_sd15_canny",
        start=f"{PLUS_PLUS}/canny/controlnet",
        released="ucfzl/ControlNet_Canny_CPO",
        triplets=MULTIGEN_TRIPLETS,
        detector=KORNIA, judge=KORNIA, reward_model=KORNIA, reward_weight=1.0,
        lr=3e-9, reg_weight=0.05, margin=0.005, steps=10_000, batch_size=256,
    ),
    "hed": TaskRow(
        kind=Hed,
        paper="hed",
        plain="lllyasviel/control_v11p_sd15_softedge",
        start=f"{PLUS_PLUS}/hed/controlnet",
        released="ucfzl/ControlNet_Hed_CPO",
        triplets=MULTIGEN_TRIPLETS,
        detector=HED, judge=HED, reward_model=HED, reward_weight=1.0,
        lr=1e-8, reg_weight=0.05, margin=0.01, steps=10_000, batch_size=256,
    ),
    "lineart": TaskRow(
        kind=Lineart,
        paper="lineart",
        plain="lllyasviel/control_v11p_sd15_lineart",
        start=f"{PLUS_PLUS}/lineart/controlnet",
        released="ucfzl/ControlNet_Lineart_CPO",
        triplets=MULTIGEN_TRIPLETS,
        detector=LINEART, judge=LINEART, reward_model=LINEART, reward_weight=10.0,
        lr=3e-9, reg_weight=0.02, margin=0.05, steps=10_000, batch_size=256,
    ),
    "depth": TaskRow(
        kind=Depth,
        paper="depth",
        plain="lllyasviel/control_v11f1p_sd15_depth",
        start=f"{PLUS_PLUS}/depth/controlnet",
        released="ucfzl/ControlNet_Depth_CPO",
        triplets=MULTIGEN_TRIPLETS,
        source_data="limingcv/MultiGen-20M_depth",
        evaluation_data="limingcv/MultiGen-20M_depth_eval",
        detector="Intel/dpt-large", judge="Intel/dpt-large",
        reward_model="Intel/dpt-hybrid-midas", reward_weight=0.5,
        lr=1e-8, reg_weight=0.05, margin=0.01, steps=10_000, batch_size=256,
    ),
}
# fmt: on
