custom_imports = dict(imports=["dbnet_mm.plugin"])
default_scope = "mmdet"
runner_type = "DBNetRunner"
randomness = dict(seed=0)

# mmdet's init_detector looks for this key. The backbone itself is model.region_pathway.backbone.
model = dict(backbone=dict())

train_cfg = dict(type="DBNetTrainLoop", max_iters=1000, val_interval=1000)
val_cfg = dict(type="ValLoop")
test_cfg = dict(type="TestLoop")

default_hooks = dict(
    step=dict(type="TrainingStepHook"),
    state=dict(type="TrainingStateHook"),
    logger=dict(type="TrainingLogHook", interval=50, log_metric_by_epoch=False),
    schedule=dict(type="PhaseScheduleHook"),
    shapes=dict(type="ShapeOrderHook"),
    checkpoint=dict(type="AtomicCheckpointHook", interval=1000, max_keep_ckpts=2),
    model_folder=dict(type="ModelFolderHook"),
)
log_processor = dict(type="LogProcessor", window_size=50, by_epoch=False, mean_pattern="loss|time")
log_level = "INFO"
visualizer = dict(type="DetLocalVisualizer", vis_backends=[dict(type="LocalVisBackend")])
env_cfg = dict(
    mp_cfg=dict(mp_start_method="fork", opencv_num_threads=0),
    dist_cfg=dict(backend="nccl"),
)
load_from = None
resume = False
