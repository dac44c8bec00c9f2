defaults:
  - _self_
  - callbacks/lightmeter/_sweeps@hydra.callbacks
  - callbacks: null
  - logger: lightmeter/both
  - experiment: null

experiment_name: lightmeter # in both trackers
seed: 0
ckpt_path: null # a checkpoint to resume from
test: true
health: true # gradient norms, learning rates, speed and memory

model:
  _target_: null # a LightningModule
data:
  _target_: null # a LightningDataModule, unless the model has its own dataloaders

trainer:
  _target_: lightning.pytorch.Trainer
  max_epochs: 10
  max_steps: -1
  accelerator: auto
  devices: 1
  strategy: auto
  precision: 32-true
  accumulate_grad_batches: 1
  log_every_n_steps: 10
  enable_progress_bar: true
  enable_model_summary: false

hydra:
  job:
    chdir: false
