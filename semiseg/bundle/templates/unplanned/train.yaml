# This bundle has classes but no plan yet. Its first training plans it for a MONAI Label studies directory,
# replaces these configs, and continues with the new ones.
first_day: {method: METHOD}
dataset_dir: null

# MONAI Label's stock app sets these.
train:
  dataset: {data: null}
  handlers: []
  trainer: {max_epochs: null}
validate:
  dataset: {data: null}

imports:
  - $import semiseg
run:
  - $semiseg.plan_and_train()
