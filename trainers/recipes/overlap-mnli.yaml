# Overlap bias on MultiNLI, at the scale of Dranker, He and Belinkov (NeurIPS 2021).
# The study's ERM is --method erm --num_train_epochs 4. On N GPUs divide the batch size by N.
dataset: overlap-mnli
dataset_options: {bias_model: google-bert/bert-base-uncased}
method: irm
model_name_or_path: google-bert/bert-base-uncased
max_length: 512  # The study cuts only at the model's limit, and the data set's preset far sooner.
sampling: environments
per_device_train_batch_size: 512
per_device_eval_batch_size: 128
activation_checkpointing: true
learning_rate: 5.0e-5
lr_scheduler_type: constant
adam_epsilon: 1.0e-6
weight_decay: 0.01
decay_all_parameters: true
max_grad_norm: 0
num_train_epochs: 5
early_stopping: tolerant
logging_steps: 50
save_total_limit: 2
penalty_weight: 10000
penalty_warmup_steps: 0.2
