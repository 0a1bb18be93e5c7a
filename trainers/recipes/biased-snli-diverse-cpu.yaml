# Diverse heads on synthetic bias, sized for a CPU. The backbone first gets as many plain updates as biased-snli-cpu.yaml.
dataset: biased-snli
method: diverse
model_name_or_path: google/bert_uncased_L-2_H-128_A-2
max_length: 40
sampling: environments
backbone_training: first
backbone_batch_size: 256
backbone_learning_rate: 3.0e-4
backbone_max_steps: 800
per_device_eval_batch_size: 128
metric: accuracy
refit: true
