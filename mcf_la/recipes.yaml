# MCF's recipe values. semiseg.methods.registry.Method describes the keys.
name: MCF
full_name: the Mutual Correction Framework
reference: "Wang, Xiao, Bi, Li and Gao. MCF: Mutual Correction Framework for Semi-Supervised Medical Image Segmentation. CVPR 2023."
trainer: mcf_la.MCFTrainer
schema: mcf_la.MCFSettings

paper:
  lr_schedule: {_target_: semiseg.StepDecay, milestones: [2500, 5000], out_of: 6000}
  training: {max_iterations: 6000, initialization: kaiming, learning_rate: 0.01, momentum: 0.9, weight_decay: 0.0001}
  method:
    use_cdr: true
    rectification_loss: mse
    rectification_weight: 0.5
    use_dcplg: true
    use_consistency: false
    temperature: 0.1
    unlabeled_weight: 0.1
  plan: {networks: [vnet, resvnet], width: 16, levels: 5, dropout: 0.5}

fast:
  method: {unlabeled_weight: 1.0, ramp_share: 0.6}
  plan: {networks: [light, strided]}
