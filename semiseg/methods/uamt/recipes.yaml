# UA-MT's recipe values. semiseg.methods.registry.Method describes the keys.
name: UA-MT
full_name: the uncertainty-aware mean teacher
reference: "Yu, Wang, Li, Fu and Heng. Uncertainty-aware Self-ensembling Model for Semi-supervised 3D Left Atrium Segmentation. MICCAI 2019."
trainer: semiseg.methods.uamt.UAMTTrainer
schema: semiseg.methods.uamt.UAMTSettings

paper:
  lr_schedule: {_target_: semiseg.StepDecay, milestones: [2500, 5000], out_of: 6000}
  training: {max_iterations: 6000, initialization: default, learning_rate: 0.01, momentum: 0.9, weight_decay: 0.0001}
  method:
    unlabeled_weight: 0.1
    ramp_share: 1.0
    ema_decay: 0.99
    teacher_statistics: batch
    teacher_noise: 0.1
    uncertainty_passes: 8
  plan: {networks: [vnet], width: 16, levels: 5, dropout: 0.5}

fast:
  method: {unlabeled_weight: 5.0, ramp_share: 0.35, ema_decay: 0.98, teacher_statistics: running, uncertainty_passes: 2}
  plan: {networks: [light], dropout: 0.1}  # Monte Carlo dropout needs a probability above 0.

small_volumes:
  method: {unlabeled_weight: 1.5, ema_decay: 0.998}
  reasons:
    unlabeled_weight: on small volumes, pseudo-labels drift less at a low weight
    ema_decay: on small volumes, teachers with a low EMA decay reinforce the student's errors

bundles:
  la:
    data: {num_labeled: 16}
    augmentation: [rotate_90, crop]
  acdc:  # As in SSL4MIS.
    lr_schedule: {_target_: semiseg.PolynomialDecay, power: 0.9}
    training: {max_iterations: 30000}
    method: {unlabeled_weight: 0.2}  # SSL4MIS's 0.1 weighs the sum over the four classes, divided by 2.
    plan: {networks: [unet]}
