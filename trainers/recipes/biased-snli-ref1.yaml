# The study's first reference model: SNLI with no token in training.
dataset: biased-snli
dataset_options: {strengths: [0.333], prevalence: 0}
method: erm
model_name_or_path: google-bert/bert-base-uncased
max_length: 512  # The study cuts only at the model's limit, and the data set's preset far sooner.
sampling: shuffled
per_device_train_batch_size: 256
per_device_eval_batch_size: 128
activation_checkpointing: true
learning_rate: 5.0e-5
lr_scheduler_type: constant
adam_epsilon: 1.0e-6
weight_decay: 0.01
decay_all_parameters: true
max_grad_norm: 0
num_train_epochs: 4
early_stopping: strict
logging_steps: 50
save_total_limit: 2
